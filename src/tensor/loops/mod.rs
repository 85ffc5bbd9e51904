//! Loops with a carried state, and what is built on them.
