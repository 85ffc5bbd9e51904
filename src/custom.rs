//! Operators with kernels of your own, which cannot leak.
//!
//! The planner owns a custom operator's outputs and scratch. It frees, recomputes and offloads them
//! like any other tensor's, and splits the call along the axes that are declared parallel. Every
//! function here is a plain `fn`, so there is no context in which a tensor could be left behind.
//!
//! ```
//! use tightrope::custom::CustomOp;
//! use tightrope::{DType, Device, Tensor, grad};
//!
//! let cube = CustomOp::builder("cube")
//!     .input("x", DType::F32)
//!     .output("y", DType::F32, |shapes| shapes["x"].clone())
//!     .parallel_axes(1)
//!     .cpu(|mut launch| {
//!         let (x, y) = (launch.input::<f32>("x"), launch.output::<f32>("y"));
//!         y.iter_mut().zip(x).for_each(|(y, x)| *y = x * x * x);
//!     })
//!     .wgsl("fn kernel(group: u32, thread: u32) {
//!         let at = group * 256 + thread;
//!         set_y(at, get_x(at) * get_x(at) * get_x(at));
//!     }")
//!     .backward(|t| vec![("dx", &t["dy"] * t["x"].square() * 3.0)])
//!     .build()?;
//!
//! let x = Tensor::from_vec(&Device::cpu(), vec![1.0, 2.0], [2]);
//! let [y] = cube.call([&x]);
//! assert_eq!(grad(&y.sum(0), [&x])?[0].to_vec::<f32>()?, [3.0, 12.0]);
//! # Ok::<(), tightrope::Error>(())
//! ```

use std::sync::Arc;

pub use crate::graph::{CpuLaunch, KernelElement, Named, Shapes};
use crate::graph::{Custom, Port};
use crate::tensor::composites::custom::{Backward, call};
use crate::{DType, Error, Result, Tensor};

/// An operator with kernels of your own. It belongs to no device, and is cheap to clone.
///
/// A kernel has to write every element of every output, and to give the same bits each time.
///
/// ```
/// use tightrope::{DType, Device, Tensor, custom::CustomOp};
///
/// let count_ones = CustomOp::builder("count_ones")
///     .input("x", DType::I32)
///     .output("y", DType::I32, |shapes| shapes["x"].clone())
///     .cpu(|mut launch| {
///         let (x, y) = (launch.input::<i32>("x"), launch.output::<i32>("y"));
///         y.iter_mut().zip(x).for_each(|(y, x)| *y = x.count_ones() as i32);
///     })
///     .build()?;
/// let [y] = count_ones.call([&Tensor::arange(&Device::cpu(), 6..9)]);
/// assert_eq!(y.to_vec::<i32>()?, [2, 3, 1]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct CustomOp(Arc<Custom>);

/// The parts of a [`CustomOp`].
///
/// ```
/// use tightrope::{DType, custom::CustomOp};
///
/// let unfinished = CustomOp::builder("norm").input("x", DType::F32).shared_input("eps", DType::F32);
/// assert!(unfinished.build().unwrap_err().to_string().contains("one output"));
/// ```
#[derive(Debug)]
#[must_use]
pub struct CustomOpBuilder(Custom);

impl CustomOp {
    /// Starts an operator. Reports and errors call it `name`.
    pub fn builder(name: &str) -> CustomOpBuilder {
        CustomOpBuilder(Custom { name: name.to_owned(), ..Custom::default() })
    }

    /// The outputs for these inputs, both in the order of their declaration. Nothing runs yet.
    ///
    /// # Panics
    /// If the counts or the types differ from those declared, the parallel axes differ between
    /// tensors, a tensor has more than six axes, or some are empty while an output is not.
    #[track_caller]
    pub fn call<const N: usize, const M: usize>(&self, inputs: [&Tensor; N]) -> [Tensor; M] {
        match call(&self.0, &inputs).try_into() {
            Ok(outputs) => outputs,
            Err(all) => panic!("{}: it has {} outputs, not {M}", self.0.name, all.len()),
        }
    }
}

fn port(name: &str, dtype: DType, is_split: bool) -> Port {
    Port { name: name.to_owned(), dtype, is_split }
}

impl CustomOpBuilder {
    /// Adds an input of `f32` or `i32`. A kernel sees it in row-major order.
    pub fn input(mut self, name: &str, dtype: DType) -> Self {
        self.0.inputs.push(port(name, dtype, true));
        self
    }

    /// Adds an input that has no parallel axes, such as a weight or a scalar. It is always whole.
    pub fn shared_input(mut self, name: &str, dtype: DType) -> Self {
        self.0.inputs.push(port(name, dtype, false));
        self
    }

    /// Adds an output of `f32` or `i32`, whose shape follows from those of the inputs.
    pub fn output(mut self, name: &str, dtype: DType, shape: fn(&Shapes) -> Vec<usize>) -> Self {
        self.0.outputs.push(port(name, dtype, true));
        self.0.output_shapes.push(shape);
        self
    }

    /// Declares that positions along the first `count` axes do not affect each other, so that the
    /// call may be split between them. Without this, every tensor has to fit in one binding.
    ///
    /// In a launch, the last of these axes has as many positions as the launch covers, and those
    /// before it have length one. Kernels, and the three functions below, see those shapes.
    pub fn parallel_axes(mut self, count: usize) -> Self {
        self.0.parallel_axes = count;
        self
    }

    /// Gives each launch an `f32` tensor named `scratch`, of this length, to work in.
    pub fn scratch(mut self, len: fn(&Shapes) -> usize) -> Self {
        self.0.scratch = Some((port("scratch", DType::F32, false), len));
        self
    }

    /// How many groups of 256 threads a GPU launch has. The default is a thread for each element of
    /// the first output.
    pub fn groups(mut self, count: fn(&Shapes) -> usize) -> Self {
        self.0.groups = Some(count);
        self
    }

    /// The work of a launch, from which the planner prices recomputing it and keeps it short of a
    /// GPU's watchdog. The default is one operation for each element of each tensor.
    pub fn flops(mut self, count: fn(&Shapes) -> usize) -> Self {
        self.0.flops = Some(count);
        self
    }

    /// The function for the CPU. It is called once for each launch, may use rayon, and must not read
    /// tensors.
    pub fn cpu(mut self, function: fn(CpuLaunch)) -> Self {
        self.0.cpu = Some(function);
        self
    }

    /// The source for wgpu, which defines `fn kernel(group: u32, thread: u32)`.
    ///
    /// For a tensor `x` it may call `get_x(at)`, `x_len()` and `x_size(axis)`, and for an output or
    /// the scratch also `set_x(at, value)`. Past the end, a load gives zero and a store does nothing.
    pub fn wgsl(mut self, source: &str) -> Self {
        self.0.wgsl = Some(source.to_owned());
        self
    }

    /// The source for CUDA, which defines
    /// `__device__ void kernel(const Tensors& t, int group, int thread)`.
    ///
    /// A tensor `x` has `t.x[at]`, `t.x.len` and `t.x.size[axis]`. NVRTC compiles it at its first use,
    /// without headers.
    ///
    /// # Safety
    /// Nothing checks the kernel. It must access only the elements of its tensors, and write only
    /// its outputs and its scratch, for every shape that it is called with.
    pub unsafe fn cuda(mut self, source: &str) -> Self {
        self.0.cuda = Some(source.to_owned());
        self
    }

    /// The gradient, as tensor code. It gets each input and output by name, and as `dy` the gradient
    /// of each output `y`. It returns `dx` for each input `x` that has one.
    ///
    /// What it uses is kept, recomputed or offloaded until then. The rest is freed.
    pub fn backward(mut self, code: fn(&Named<Tensor>) -> Vec<(&'static str, Tensor)>) -> Self {
        self.0.backward = Some(Box::new(Backward::Code(code)));
        self
    }

    /// The gradient, as another operator. Its inputs and outputs are named as for
    /// [`backward`](Self::backward), and it declares only those that it needs.
    pub fn backward_op(mut self, operator: &CustomOp) -> Self {
        self.0.backward = Some(Box::new(Backward::Operator(operator.0.clone())));
        self
    }

    /// Checks the declaration, and the WGSL if the `wgpu` feature is on.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`](crate::ErrorKind::InvalidInput). An error in the WGSL shows its line.
    pub fn build(self) -> Result<CustomOp> {
        let checked = check_ports(&self.0).and_then(|()| check_backward(&self.0));
        #[cfg(feature = "wgpu")]
        let checked = checked.and_then(|()| {
            crate::device::check_custom_wgsl(&self.0)
                .map_err(|report| format!("its WGSL is invalid:\n{report}"))
        });
        match checked {
            Ok(()) => Ok(CustomOp(Arc::new(self.0))),
            Err(problem) => {
                Err(Error::invalid(format!("the custom operator `{}`: {problem}", self.0.name)))
            }
        }
    }
}

fn check_ports(definition: &Custom) -> Result<(), String> {
    if definition.inputs.is_empty() || definition.outputs.is_empty() {
        return Err("it needs at least one input and one output".into());
    }
    if definition.cuda.as_ref().is_some_and(|source| source.contains('\0')) {
        return Err("its CUDA source has a zero byte".into());
    }
    for Port { name, dtype, .. } in definition.ports() {
        let is_identifier = name.starts_with(|letter: char| letter.is_ascii_alphabetic())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
        if !is_identifier {
            return Err(format!(
                "`{name}` is not a letter followed by letters, digits and underscores"
            ));
        }
        if definition.ports().filter(|other| other.name == *name).count() > 1 {
            return Err(format!("two tensors are named `{name}`"));
        }
        if !matches!(dtype, DType::F32 | DType::I32) {
            return Err(format!("`{name}` is {dtype}, and kernels take only f32 and i32"));
        }
    }
    Ok(())
}

fn check_backward(definition: &Custom) -> Result<(), String> {
    let Some(backward) = &definition.backward else { return Ok(()) };
    let is_gradient_of = |ports: &[Port], name: &str| {
        ports.iter().any(|port| name.strip_prefix('d') == Some(&port.name))
    };
    let tensors = || definition.inputs.iter().chain(&definition.outputs);
    if let Some(port) = tensors().find(|port| is_gradient_of(&definition.outputs, &port.name)) {
        return Err(format!("`{}` is the name of an output's gradient", port.name));
    }
    let Some(Backward::Operator(other)) = backward.downcast_ref() else { return Ok(()) };
    let is_given = |name: &str| {
        is_gradient_of(&definition.outputs, name) || tensors().any(|port| port.name == name)
    };
    if let Some(port) = other.inputs.iter().find(|port| !is_given(&port.name)) {
        return Err(format!(
            "its backward takes `{}`, which is no input, output or output's gradient",
            port.name
        ));
    }
    match other.outputs.iter().find(|port| !is_gradient_of(&definition.inputs, &port.name)) {
        Some(port) => {
            Err(format!("its backward gives `{}`, which is no input's gradient", port.name))
        }
        None => Ok(()),
    }
}
