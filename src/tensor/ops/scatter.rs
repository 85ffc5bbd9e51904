//! Scatters that combine by other means than a sum.
