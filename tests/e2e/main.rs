//! Tests of the real binary, on real sockets.

mod admin;
mod applications;
mod browser;
mod certificates;
mod commands;
mod compose;
mod examples;
mod faults;
mod files;
mod floods;
mod isolation;
mod kill;
mod limits;
mod links;
mod manual;
mod operating;
mod other_peers;
mod processes;
mod released;
mod replay;
mod security;
mod signals;
mod support;
mod terminals;
