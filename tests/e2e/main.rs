//! Tests of the real binary, on real sockets.

mod applications;
mod commands;
mod examples;
mod links;
mod replay;
mod support;
mod terminals;
