//! The definition of a custom operator, as the planner and the devices see it.
//!
//! Its functions are plain pointers. They can capture nothing, and so cannot keep a tensor alive.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Index;

use crate::graph::{DType, Element};

/// The most axes that a custom operator's tensors may have.
pub(crate) const MAX_CUSTOM_RANK: usize = 6;

/// Something for each of a custom operator's tensors, indexed by name.
///
/// ```
/// use tightrope::custom::{CustomOp, Named, Shapes};
/// use tightrope::{DType, Tensor};
///
/// fn like_x(shapes: &Shapes) -> Vec<usize> {
///     shapes["x"].clone()
/// }
///
/// fn backward(tensors: &Named<Tensor>) -> Vec<(&'static str, Tensor)> {
///     vec![("dx", &tensors["dy"] * &tensors["y"])]
/// }
///
/// let exp = CustomOp::builder("exp")
///     .input("x", DType::F32)
///     .output("y", DType::F32, like_x)
///     .backward(backward);
/// ```
#[derive(Debug)]
pub struct Named<'a, T>(pub(crate) Vec<(&'a str, T)>);

/// The shapes of a custom operator's tensors, indexed by name.
///
/// ```
/// use tightrope::DType;
/// use tightrope::custom::{CustomOp, Shapes};
///
/// fn one_for_each_row(shapes: &Shapes) -> Vec<usize> {
///     vec![shapes["x"][0]]
/// }
///
/// let median = CustomOp::builder("median").input("x", DType::F32);
/// median.output("y", DType::F32, one_for_each_row).build()?;
/// # Ok::<(), tightrope::Error>(())
/// ```
pub type Shapes<'a> = Named<'a, Vec<usize>>;

impl<T> Named<'_, T> {
    #[track_caller]
    fn position(&self, name: &str) -> usize {
        let Some(position) = self.0.iter().position(|entry| entry.0 == name) else {
            let names: Vec<&str> = self.0.iter().map(|entry| entry.0).collect();
            panic!("there is no tensor `{name}` here, only {names:?}");
        };
        position
    }
}

impl<T> Index<&str> for Named<'_, T> {
    type Output = T;

    #[track_caller]
    fn index(&self, name: &str) -> &T {
        &self.0[self.position(name)].1
    }
}

/// A Rust type that a custom operator's tensors can hold: `f32` or `i32`.
///
/// ```
/// use tightrope::custom::{CpuLaunch, CustomOp, KernelElement};
/// use tightrope::{DType, Device, Tensor};
///
/// fn rotate<T: KernelElement>(mut launch: CpuLaunch) {
///     let (x, y) = (launch.input::<T>("x"), launch.output::<T>("y"));
///     y.copy_from_slice(x);
///     y.rotate_left(1);
/// }
///
/// let operator = CustomOp::builder("rotate")
///     .input("x", DType::I32)
///     .output("y", DType::I32, |shapes| shapes["x"].clone())
///     .cpu(rotate::<i32>)
///     .build()?;
/// let [y] = operator.call([&Tensor::arange(&Device::cpu(), 0..3)]);
/// assert_eq!(y.to_vec::<i32>()?, [1, 2, 0]);
/// # Ok::<(), tightrope::Error>(())
/// ```
pub trait KernelElement: Element + sealed::Plain {}

mod sealed {
    pub trait Plain: bytemuck::Pod {}

    impl Plain for f32 {}
    impl Plain for i32 {}
}

impl KernelElement for f32 {}
impl KernelElement for i32 {}

/// The memory of one call of a custom operator's CPU function. It is lent for that call only.
///
/// ```
/// use tightrope::custom::CpuLaunch;
///
/// fn sum_rows(mut launch: CpuLaunch) {
///     let width = launch.shape("x")[1];
///     let (x, sums) = (launch.input::<f32>("x"), launch.output::<f32>("sums"));
///     for (row, sum) in x.chunks(width).zip(sums) {
///         *sum = row.iter().sum();
///     }
/// }
/// # use tightrope::{DType, Device, Tensor, custom::CustomOp};
/// # let op = CustomOp::builder("sum_rows").input("x", DType::F32)
/// #     .output("sums", DType::F32, |shapes| vec![shapes["x"][0]]).cpu(sum_rows).build()?;
/// # let [sums] = op.call([&Tensor::ones(&Device::cpu(), [2, 3])]);
/// # assert_eq!(sums.to_vec::<f32>()?, [3.0, 3.0]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Debug)]
pub struct CpuLaunch<'a> {
    pub(crate) shapes: Shapes<'a>,
    pub(crate) inputs: Named<'a, (DType, &'a [u32])>,
    pub(crate) outputs: Named<'a, Option<(DType, &'a mut [u32])>>,
}

impl<'a> CpuLaunch<'a> {
    /// The shape of a tensor's part in this call.
    #[track_caller]
    pub fn shape(&self, name: &str) -> &[usize] {
        &self.shapes[name]
    }

    /// An input's elements, in row-major order.
    ///
    /// # Panics
    /// If there is no such input, or `T` is not its type.
    #[track_caller]
    pub fn input<T: KernelElement>(&self, name: &str) -> &'a [T] {
        let (dtype, words) = self.inputs[name];
        assert!(dtype == T::DTYPE, "the input `{name}` is {dtype}, not {}", T::DTYPE);
        bytemuck::cast_slice(words)
    }

    /// An output's elements, or those of `"scratch"`. They start with arbitrary values.
    ///
    /// # Panics
    /// If there is no such output, `T` is not its type, or it has been taken before.
    #[track_caller]
    pub fn output<T: KernelElement>(&mut self, name: &str) -> &'a mut [T] {
        let position = self.outputs.position(name);
        let Some((dtype, words)) = self.outputs.0[position].1.take() else {
            panic!("the output `{name}` is taken twice");
        };
        assert!(dtype == T::DTYPE, "the output `{name}` is {dtype}, not {}", T::DTYPE);
        bytemuck::cast_slice_mut(words)
    }
}

/// One of a custom operator's tensors.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Port {
    pub name: String,
    pub dtype: DType,
    /// Whether it is cut along the parallel axes, rather than whole in every launch.
    pub is_split: bool,
}

pub(crate) type Measure = fn(&Shapes) -> usize;

#[derive(Default)]
pub(crate) struct Custom {
    pub name: String,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub output_shapes: Vec<fn(&Shapes) -> Vec<usize>>,
    pub parallel_axes: usize,
    pub scratch: Option<(Port, Measure)>,
    pub groups: Option<Measure>,
    pub flops: Option<Measure>,
    pub cpu: Option<fn(CpuLaunch)>,
    pub wgsl: Option<String>,
    pub cuda: Option<String>,
    /// Only the tensor layer knows its type.
    pub backward: Option<Box<dyn Any + Send + Sync>>,
}

impl Custom {
    /// The operands of a launch, in order: the outputs, the scratch, and the inputs.
    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.outputs.iter().chain(self.scratch.iter().map(|(port, _)| port)).chain(&self.inputs)
    }

    /// How many of the [`ports`](Self::ports) are written.
    pub fn results(&self) -> usize {
        self.outputs.len() + usize::from(self.scratch.is_some())
    }

    /// The shapes of the inputs, and then of the outputs that follow from them.
    pub fn shapes(&self, inputs: impl IntoIterator<Item = Vec<usize>>) -> Shapes<'_> {
        let mut shapes = Named(self.inputs.iter().map(|port| &port.name[..]).zip(inputs).collect());
        let outputs: Vec<Vec<usize>> = self.output_shapes.iter().map(|of| of(&shapes)).collect();
        shapes.0.extend(self.outputs.iter().map(|port| &port.name[..]).zip(outputs));
        shapes
    }

    /// All that plans and kernels depend on, so that an operator that is built again finds them.
    fn identity(&self) -> impl Eq {
        let measures = [self.scratch.as_ref().map(|scratch| scratch.1), self.groups, self.flops];
        let functions = (&self.output_shapes, measures, self.cpu);
        (
            &self.name,
            &self.inputs,
            &self.outputs,
            self.parallel_axes,
            functions,
            &self.wgsl,
            &self.cuda,
        )
    }
}

impl PartialEq for Custom {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.identity() == other.identity()
    }
}

impl Eq for Custom {}

impl Hash for Custom {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CustomOp({:?})", self.name)
    }
}
