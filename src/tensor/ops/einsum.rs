//! Einstein summation.

use std::collections::BTreeMap;

use crate::tensor::Tensor;

use crate::runtime::Origin;

/// An axis's name. Those under an ellipsis count back from its end, and sort before letters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Ellipsis(isize),
    Letter(char),
}

impl Tensor {
    /// Sums products as an equation such as `"bij,bjk->bik"` says, with NumPy's rules: `...`
    /// broadcasts, a letter repeated in one operand takes a diagonal, and without `->` the result
    /// has the letters that appear once, in alphabetical order.
    ///
    /// Operands are contracted from left to right.
    ///
    /// ```
    /// # use tightrope::{Device, Tensor};
    /// let x = Tensor::from_vec(&Device::cpu(), vec![1.0, 2.0, 3.0, 4.0], [2, 2]);
    /// assert_eq!(Tensor::einsum("ij,ij->i", [&x, &x]).to_vec::<f32>()?, [5.0, 25.0]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    ///
    /// # Panics
    /// If the equation is malformed or does not fit the operands.
    #[track_caller]
    pub fn einsum<'a>(equation: &str, operands: impl IntoIterator<Item = &'a Self>) -> Self {
        let operands: Vec<&Self> = operands.into_iter().collect();
        let shapes: Vec<&[usize]> = operands.iter().map(|operand| operand.shape()).collect();
        let (inputs, output) = match parse(equation, &shapes) {
            Ok(labels) => labels,
            Err(problem) => {
                panic!("einsum: `{equation}` does not fit shapes {shapes:?}: {problem}")
            }
        };
        Origin::caller().pin(|| {
            let mut terms =
                operands.iter().zip(&inputs).map(|(operand, labels)| Term::new(operand, labels));
            let mut product = terms.next().expect("an equation has an operand");
            for (term, done) in terms.zip(2..) {
                product = product.times(term, &[inputs[done..].concat(), output.clone()].concat());
            }
            product.keeping(&output).arranged(&output)
        })
    }
}

/// The labels of each operand, and of the result.
fn parse(equation: &str, shapes: &[&[usize]]) -> Result<(Vec<Vec<Label>>, Vec<Label>), String> {
    let equation: String = equation.split_whitespace().collect();
    let (left, right) =
        equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    let subscripts: Vec<&str> = left.split(',').collect();
    if subscripts.len() != shapes.len() {
        return Err(format!("it has {} operands", subscripts.len()));
    }

    let mut inputs = Vec::new();
    let mut lengths: BTreeMap<Label, usize> = BTreeMap::new();
    for (subscript, shape) in subscripts.iter().zip(shapes) {
        let letters = subscript.replace("...", "").len();
        let labels = labels(subscript, shape.len().saturating_sub(letters))?;
        if labels.len() != shape.len() {
            return Err(format!("`{subscript}` does not have {} axes", shape.len()));
        }
        for (&label, &length) in labels.iter().zip(*shape) {
            let known = lengths.entry(label).or_insert(1);
            let first_here =
                labels.iter().position(|&other| other == label).map(|axis| shape[axis]);
            if first_here != Some(length) || (length != 1 && ![1, length].contains(known)) {
                return Err(format!("`{subscript}` gives an axis another length, {length}"));
            }
            *known = if length == 1 { *known } else { length };
        }
        inputs.push(labels);
    }

    let count =
        |labels: &[Label], label: Label| labels.iter().filter(|&&other| other == label).count();
    let is_ellipsis = |label: &Label| matches!(label, Label::Ellipsis(_));
    let output = match right {
        Some(right) => labels(right, lengths.keys().filter(|label| is_ellipsis(label)).count())?,
        None => lengths
            .keys()
            .copied()
            .filter(|l| is_ellipsis(l) || count(&inputs.concat(), *l) == 1)
            .collect(),
    };
    if output.iter().any(|label| count(&output, *label) > 1 || !lengths.contains_key(label)) {
        return Err("the result repeats a letter, or has one that no operand has".into());
    }
    Ok((inputs, output))
}

fn labels(subscript: &str, ellipsis_axes: usize) -> Result<Vec<Label>, String> {
    let letters = |text: &str| match text.chars().find(|letter| !letter.is_ascii_alphabetic()) {
        Some(other) => Err(format!("`{other}` is not a letter")),
        None => Ok(text.chars().map(Label::Letter).collect::<Vec<_>>()),
    };
    let Some((before, after)) = subscript.split_once("...") else { return letters(subscript) };
    let ellipsis = (-(ellipsis_axes as isize)..0).map(Label::Ellipsis).collect();
    Ok([letters(before)?, ellipsis, letters(after)?].concat())
}

/// A tensor whose axes have distinct labels. Axes of length one are left out, which broadcasts them.
struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

impl Term {
    fn new(operand: &Tensor, labels: &[Label]) -> Self {
        let mut tensor = operand.clone();
        for (axis, label) in labels.iter().enumerate() {
            if let Some(first) = labels[..axis].iter().position(|other| other == label) {
                tensor = tensor.shear(axis, first, 0, 1, 1);
            }
        }
        let kept = labels.iter().zip(tensor.shape()).filter(|(_, length)| **length != 1);
        Self { labels: kept.map(|(label, _)| *label).collect(), tensor: tensor.squeeze(..) }
    }

    fn axis(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|own| own == label)
    }

    fn lengths(&self, labels: &[Label]) -> Vec<usize> {
        labels
            .iter()
            .map(|label| self.axis(label).map_or(1, |axis| self.tensor.shape()[axis]))
            .collect()
    }

    /// The tensor with an axis for each of `order`, which has all of its labels.
    fn arranged(&self, order: &[Label]) -> Tensor {
        let axes: Vec<usize> = order.iter().filter_map(|label| self.axis(label)).collect();
        self.tensor.permute(axes).reshape(self.lengths(order))
    }

    /// Sums over the labels that are not needed.
    fn keeping(self, needed: &[Label]) -> Self {
        let (labels, summed): (Vec<Label>, Vec<Label>) =
            self.labels.iter().partition(|label| needed.contains(label));
        // Even a sum over no axes would widen a 16-bit factor, which a product then needs a copy of.
        if summed.is_empty() && self.tensor.dtype().is_float() {
            return self;
        }
        Self {
            tensor: self
                .tensor
                .sum(summed.iter().filter_map(|label| self.axis(label)).collect::<Vec<_>>()),
            labels,
        }
    }

    fn times(self, other: Self, needed: &[Label]) -> Self {
        let a = self.keeping(&[needed, &other.labels].concat());
        let b = other.keeping(&[needed, &a.labels].concat());
        let (shared, rows): (Vec<Label>, Vec<Label>) =
            a.labels.iter().partition(|label| b.axis(label).is_some());
        let (batch, depth): (Vec<Label>, Vec<Label>) =
            shared.iter().partition(|label| needed.contains(label));
        let columns: Vec<Label> =
            b.labels.iter().copied().filter(|label| a.axis(label).is_none()).collect();
        let labels = [&batch[..], &rows, &columns].concat();

        let floats = [&a, &b].iter().all(|term| term.tensor.dtype().is_float());
        if !floats || [&rows, &depth, &columns].iter().any(|labels| labels.is_empty()) {
            let all = [labels, depth].concat();
            return Self { tensor: a.arranged(&all) * b.arranged(&all), labels: all }
                .keeping(needed);
        }
        let matrices = |term: &Self, down: &[Label], across: &[Label]| {
            let sides = [down, across].map(|side| term.lengths(side).iter().product());
            term.arranged(&[&batch, down, across].concat())
                .reshape([&term.lengths(&batch)[..], &sides].concat())
                .autocast_factor()
        };
        let shape = [a.lengths(&batch), a.lengths(&rows), b.lengths(&columns)].concat();
        Self {
            tensor: matrices(&a, &rows, &depth)
                .product(&matrices(&b, &depth, &columns))
                .autocast_result()
                .reshape(shape),
            labels,
        }
    }
}
