//! Operators over the spatial axes of images and volumes.
