//! Certificates that are missing, wrong, expiring or made by another tool.
