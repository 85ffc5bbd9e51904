//! Values that outlive a plan: where they live, and how they move.

pub(super) mod between_devices;
pub(super) mod parts;
pub(super) mod prepare;
pub(super) mod registry;
pub(super) mod value;
