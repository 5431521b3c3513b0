//! Links through NAT and over slow lines, in network namespaces.
