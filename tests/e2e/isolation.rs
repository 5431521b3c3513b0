//! A slow party harms nobody else.
