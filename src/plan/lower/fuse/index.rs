//! Affine indices: how a position in a loop nest becomes a position in a view's input.

use crate::graph::kernel::Register;
use crate::graph::{Node, Op, shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Variable {
    /// A loop of the nest: the n-th factor of one of the domain's axes.
    Loop { axis: usize, factor: usize },
    /// An index read from data, and clamped to `0..extent`.
    Data { register: Register, extent: usize },
}

/// `offset + Σ coefficient × variable`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Affine {
    pub offset: i64,
    pub terms: Vec<(Variable, i64)>,
}

impl Affine {
    pub fn of(variable: Variable) -> Self {
        Self { offset: 0, terms: vec![(variable, 1)] }
    }

    pub fn shifted(&self, by: i64) -> Self {
        Self { offset: self.offset + by, terms: self.terms.clone() }
    }

    /// `Σ scale × part`, in a canonical form.
    pub fn sum<'a>(parts: impl IntoIterator<Item = (&'a Self, i64)>) -> Self {
        let mut sum = Self::default();
        for (part, scale) in parts {
            sum.offset += part.offset * scale;
            for &(variable, coefficient) in &part.terms {
                match sum.terms.binary_search_by_key(&variable, |term| term.0) {
                    Ok(at) => sum.terms[at].1 += coefficient * scale,
                    Err(at) => sum.terms.insert(at, (variable, coefficient * scale)),
                }
            }
        }
        sum.terms.retain(|term| term.1 != 0);
        sum
    }

    /// The row-major position of `index` in `shape`.
    pub fn flatten(index: &[Self], shape: &[usize]) -> Self {
        Self::sum(index.iter().zip(shape::strides(shape)))
    }

    /// The least and the greatest value.
    pub fn range(&self, domain: &Domain) -> [i64; 2] {
        self.terms.iter().fold([self.offset; 2], |[low, high], &(variable, coefficient)| {
            let span = coefficient * (domain.extent(variable) as i64 - 1);
            [low + span.min(0), high + span.max(0)]
        })
    }
}

/// The loops of a nest. An axis has several when a reshape merged it from several.
#[derive(Clone, Debug)]
pub(super) struct Domain {
    factors: Vec<Vec<usize>>,
}

impl Domain {
    pub fn new(shape: &[usize]) -> Self {
        Self { factors: shape.iter().map(|&length| vec![length]).collect() }
    }

    pub fn extent(&self, variable: Variable) -> usize {
        match variable {
            Variable::Loop { axis, factor } => self.factors[axis][factor],
            Variable::Data { extent, .. } => extent,
        }
    }

    /// The loops of one axis, outermost first.
    pub fn loops(&self, axis: usize) -> impl Iterator<Item = Variable> + use<> {
        (0..self.factors[axis].len()).map(move |factor| Variable::Loop { axis, factor })
    }

    /// The position along each axis.
    pub fn index(&self) -> Vec<Affine> {
        let position = |(axis, factors): (usize, &Vec<usize>)| {
            let terms = self.loops(axis).zip(shape::strides(factors));
            Affine { offset: 0, terms: terms.filter(|term| self.extent(term.0) > 1).collect() }
        };
        self.factors.iter().enumerate().map(position).collect()
    }

    /// Splits a loop in two, of which the inner has `inner` iterations.
    pub fn refine(&mut self, axis: usize, factor: usize, inner: usize) {
        self.factors[axis][factor] /= inner;
        self.factors[axis].insert(factor + 1, inner);
    }
}

/// Why an index cannot pass through a reshape.
#[derive(Clone, Copy, Debug)]
pub(super) enum Blocked {
    /// It can once the domain is refined like this.
    Refine {
        axis: usize,
        factor: usize,
        inner: usize,
    },
    Inexpressible,
}

/// The position in a view's input that `index` of the view shows.
pub(super) fn through_view(
    view: &Node,
    input_shape: &[usize],
    index: &[Affine],
    domain: &Domain,
) -> Result<Vec<Affine>, Blocked> {
    let mut inner = index.to_vec();
    match &view.op {
        Op::Reshape => return through_reshape(&view.shape, input_shape, index, domain),
        Op::Permute(order) => {
            for (position, &axis) in index.iter().zip(order) {
                inner[axis] = position.clone();
            }
        }
        Op::Expand => {
            for (position, _) in inner.iter_mut().zip(input_shape).filter(|(_, n)| **n == 1) {
                *position = Affine::default();
            }
        }
        &Op::Slice { axis, start, step } => {
            inner[axis] = Affine::sum([(&index[axis], step as i64)]).shifted(start as i64);
        }
        &Op::Shear { axis, by, start, slope } => {
            let sheared = Affine::sum([(&index[axis], 1), (&index[by], slope as i64)]);
            inner[axis] = sheared.shifted(start as i64);
        }
        other => unreachable!("{other:?} is not a view"),
    }
    Ok(inner)
}

/// Pairs off the shortest runs of axes with equal element counts, and converts each on its own.
pub(super) fn through_reshape(
    shape: &[usize],
    input_shape: &[usize],
    index: &[Affine],
    domain: &Domain,
) -> Result<Vec<Affine>, Blocked> {
    let mut inner = Vec::with_capacity(input_shape.len());
    let mut axis = 0;
    while inner.len() < input_shape.len() {
        let (first, input_first) = (axis, inner.len());
        let mut input_end = input_first + 1;
        let (mut len, mut input_len) = (1, input_shape[input_first]);
        while len != input_len {
            if len < input_len {
                len *= shape[axis];
                axis += 1;
            } else {
                input_len *= input_shape[input_end];
                input_end += 1;
            }
        }
        let flat = Affine::flatten(&index[first..axis], &shape[first..axis]);
        inner.extend(unflatten(&flat, &input_shape[input_first..input_end], domain)?);
    }
    Ok(inner)
}

/// Splits a row-major position into one for each axis, if no axis ever carries into the next.
fn unflatten(flat: &Affine, shape: &[usize], domain: &Domain) -> Result<Vec<Affine>, Blocked> {
    let mut index = vec![Affine::default(); shape.len()];
    let mut rest = flat.clone();
    for axis in (1..shape.len()).rev() {
        let length = shape[axis] as i64;
        let (outer, own): (Vec<_>, Vec<_>) =
            rest.terms.iter().partition(|term| term.1 % length == 0);
        index[axis] = Affine { offset: rest.offset.rem_euclid(length), terms: own };
        let [low, high] = index[axis].range(domain);
        if low < 0 || high >= length {
            return Err(refinement(&index[axis], length, domain));
        }
        rest.offset = rest.offset.div_euclid(length);
        rest.terms = outer.iter().map(|&(variable, step)| (variable, step / length)).collect();
    }
    index[0] = rest;
    Ok(index)
}

/// Looks for a loop that runs over an axis of `length` a whole number of times.
fn refinement(position: &Affine, length: i64, domain: &Domain) -> Blocked {
    for &(variable, coefficient) in &position.terms {
        let (inner, extent) = ((length / coefficient.abs()) as usize, domain.extent(variable));
        if let Variable::Loop { axis, factor } = variable
            && length % coefficient == 0
            && extent > inner
            && extent.is_multiple_of(inner)
        {
            return Blocked::Refine { axis, factor, inner };
        }
    }
    Blocked::Inexpressible
}
