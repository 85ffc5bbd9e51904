//! Layers that change the spatial size of images and volumes.
