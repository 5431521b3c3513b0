//! Tests of the real binary, on real sockets.

mod applications;
mod commands;
mod compose;
mod examples;
mod faults;
mod floods;
mod kill;
mod limits;
mod links;
mod operating;
mod replay;
mod security;
mod signals;
mod support;
mod terminals;
