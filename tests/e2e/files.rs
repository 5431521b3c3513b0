//! Network files and batch files, as people write, paste and grow them.
