//! Tile: cut values into contiguous pieces, and operations into tiles.
//!
//! Operations that differ only in which values they name, as in the blocks of a model, are one
//! [class](classes) and share one [`Pattern`] of tiles. An [`Outline`] gives each operation its
//! pattern, and already bounds the step's time and memory from below. Only one that looks promising
//! becomes a [`Tiling`], whose tiles are then put in [`order`].

mod bisect;
mod call;
mod classes;
mod liveness;
mod nest;
mod order;
mod outline;
mod pattern;
mod strip;
mod tiling;

pub(super) use liveness::Liveness;
pub(super) use order::{Schedule, order};
pub(super) use outline::{Outline, Tiler};
pub(super) use pattern::{Cell, Effect};
pub(super) use strip::{couplings, strip};
pub(super) use tiling::{PieceId, TileId, Tiling};
