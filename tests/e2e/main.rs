//! Tests of the real binary, on real sockets.

mod admin;
mod applications;
mod browser;
mod commands;
mod compose;
mod examples;
mod faults;
mod floods;
mod kill;
mod limits;
mod links;
mod manual;
mod operating;
mod other_peers;
mod released;
mod replay;
mod security;
mod signals;
mod support;
mod terminals;
