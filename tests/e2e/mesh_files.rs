//! What `check`, `routes` and the map say about a mesh, and the longer names.
