//! Integer arithmetic and bit operations.
