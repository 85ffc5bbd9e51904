//! Getting values out of tensors: to the host, or to another device.

use super::{Step, Tensor};
use crate::graph::Element;
use crate::runtime::{Device, Handle, Origin};
use crate::{Error, ErrorKind, Result};

impl Tensor {
    /// The elements in row-major order, after running whatever they need.
    ///
    /// The tensor keeps its recipe, so it can still be differentiated, and keeps its value for as
    /// long as anything needs it.
    ///
    /// # Panics
    /// If `T` is not the tensor's type.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        pollster::block_on(self.to_vec_async())
    }

    /// [`to_vec`](Self::to_vec) without blocking.
    #[track_caller]
    pub fn to_vec_async<T: Element>(&self) -> impl Future<Output = Result<Vec<T>>> + Send + use<T> {
        self.expect_dtype("to_vec", "tensor", T::DTYPE);
        let (tensor, origin) = (self.clone(), Origin::caller());
        async move {
            let mut elements = Vec::new();
            let sink = |bytes: &[u8]| {
                elements.try_reserve_exact(tensor.numel() - elements.len()).map_err(|_| {
                    let message = format!(
                        "the host has no room for {:?} elements at {}; stream them with `read_bytes`",
                        tensor.shape(),
                        tensor.node.origin
                    );
                    Error::new(ErrorKind::TooLarge, message)
                })?;
                let stored = bytes.chunks_exact(T::DTYPE.bytes() as usize);
                elements.extend(stored.map(|element| T::from_word(T::DTYPE.decode(element))));
                Ok(())
            };
            tensor.device().read(&tensor.node, origin, sink).await?;
            Ok(elements)
        }
    }

    /// Hands the little-endian elements to `sink` in row-major order, a megabyte at a time, so that a
    /// tensor of any size can be saved. `sink` must not read tensors.
    #[track_caller]
    pub fn read_bytes(&self, sink: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        pollster::block_on(self.device().read(&self.node, Origin::caller(), sink))
    }

    /// The only element.
    ///
    /// # Panics
    /// If there is not exactly one, or `T` is not its type.
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        pollster::block_on(self.item_async())
    }

    /// [`item`](Self::item) without blocking.
    #[track_caller]
    pub fn item_async<T: Element>(&self) -> impl Future<Output = Result<T>> + Send + use<T> {
        assert!(self.numel() == 1, "item: shape {:?} is not one element", self.shape());
        let elements = self.to_vec_async();
        async { Ok(elements.await?[0]) }
    }

    /// Computes the tensor, and returns it as a value on the device without a recipe. No gradient
    /// passes through that, and no later update affects it.
    ///
    /// To share work between several tensors, use [`Device::eval`](crate::Device::eval).
    #[track_caller]
    pub fn eval(&self) -> Result<Self> {
        pollster::block_on(self.eval_async())
    }

    /// [`eval`](Self::eval) without blocking.
    #[track_caller]
    pub fn eval_async(&self) -> impl Future<Output = Result<Self>> + Send + use<> {
        let running = Step::new(self.device()).output(self).run_async();
        async { Ok(running.await?.remove(0)) }
    }

    /// Computes the tensor, and returns it as a value on `device`, as [`eval`](Self::eval) does on
    /// its own. No gradient passes between devices.
    ///
    /// The elements cross a megabyte at a time, and both devices keep to their budgets.
    ///
    /// ```
    /// use tightrope::{Device, Tensor};
    ///
    /// let (first, second) = (Device::cpu(), Device::builder().open()?);
    /// let x = Tensor::arange(&first, 0..3).to_device(&second)?;
    /// assert_eq!((x + Tensor::full(&second, [3], 10)).to_vec::<i32>()?, [10, 11, 12]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[track_caller]
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        pollster::block_on(self.to_device_async(device))
    }

    /// [`to_device`](Self::to_device) without blocking.
    #[track_caller]
    pub fn to_device_async(
        &self,
        device: &Device,
    ) -> impl Future<Output = Result<Self>> + Send + use<> {
        let (tensor, device, origin) = (self.clone(), device.clone(), Origin::caller());
        let blank = Self::scalar_fill(&device, self.shape(), self.dtype(), 0.0).node;
        async move {
            if *tensor.device() == device {
                return origin.pin(|| tensor.eval_async()).await;
            }
            let copy = tensor.device().copy_over(&tensor.node, blank, origin.clone()).await?;
            Ok(origin.pin(|| Self { node: Handle::of_value(&device, copy) }))
        }
    }
}
