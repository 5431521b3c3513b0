//! Tests of the real binary, on real sockets.

mod applications;
mod commands;
mod compose;
mod examples;
mod links;
mod operating;
mod replay;
mod support;
mod terminals;
