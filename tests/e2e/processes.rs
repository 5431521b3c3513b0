//! The node as a process: its programs, signals, output and inbox folder.
