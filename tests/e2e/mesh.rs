//! Routing round failures, heartbeats, and nodes that only dial out.
