//! Calls of custom operators in the graph, and their gradients.

use std::sync::Arc;

use crate::graph::{Custom, DType, MAX_CUSTOM_RANK, Named, Op, Port};
use crate::runtime::{Node, Origin, Recipe};
use crate::tensor::Tensor;
use crate::{Error, ErrorKind};

pub(crate) type BackwardCode = fn(&Named<Tensor>) -> Vec<(&'static str, Tensor)>;

/// What [`Custom::backward`] holds.
pub(crate) enum Backward {
    Code(BackwardCode),
    Operator(Arc<Custom>),
}

#[track_caller]
pub(crate) fn call(definition: &Arc<Custom>, inputs: &[&Tensor]) -> Vec<Tensor> {
    let (name, wanted) = (&definition.name, definition.inputs.len());
    assert!(inputs.len() == wanted, "{name}: it takes {wanted} inputs, not {}", inputs.len());
    let mut operands = Vec::new();
    for (input, port) in inputs.iter().zip(&definition.inputs) {
        let operand = input.cast(input.dtype().widened());
        operand.expect_dtype(name, &format!("input `{}`", port.name), port.dtype);
        operands.push(operand);
    }
    let shapes = definition.shapes(operands.iter().map(|operand| operand.shape().to_vec()));
    assert_shapes_fit(definition, &shapes);
    let operands = Vec::from_iter(&operands);
    let output = |(output, port): (usize, &Port)| {
        let op = Op::Custom { definition: definition.clone(), output };
        operands[0].derive(op, &operands, &shapes[&port.name], port.dtype)
    };
    Origin::caller().pin(|| definition.outputs.iter().enumerate().map(output).collect())
}

#[track_caller]
fn assert_shapes_fit(definition: &Custom, shapes: &Named<Vec<usize>>) {
    let (name, axes) = (&definition.name, definition.parallel_axes);
    let rows = shapes[&definition.outputs[0].name].get(..axes);
    let has_work = definition.outputs.iter().any(|port| !shapes[&port.name].contains(&0));
    for port in definition.inputs.iter().chain(&definition.outputs) {
        let shape = &shapes[&port.name];
        let problem = if shape.len() > MAX_CUSTOM_RANK {
            format!("has more than {MAX_CUSTOM_RANK} axes")
        } else if port.is_split && (rows.is_none() || shape.get(..axes) != rows) {
            format!("does not share its first {axes} axes with the others: {:?}", shapes.0)
        } else if has_work && shape.contains(&0) {
            "is empty, and not all outputs are".into()
        } else {
            continue;
        };
        panic!("{name}: `{}`, of shape {shape:?}, {problem}", port.name);
    }
}

/// Whether two nodes are outputs of one custom operator on the same inputs.
pub(in crate::tensor) fn same_call(a: &Node, b: &Node) -> bool {
    match (&a.recipe, &b.recipe) {
        (
            Recipe::Op(Op::Custom { definition: x, .. }),
            Recipe::Op(Op::Custom { definition: y, .. }),
        ) => Arc::ptr_eq(x, y) && a.inputs.iter().zip(&b.inputs).all(|(a, b)| a.id == b.id),
        _ => false,
    }
}

/// The gradients of a call's inputs, by position. `upstream` has nodes of the call, with theirs.
pub(in crate::tensor) fn gradients(
    definition: &Arc<Custom>,
    inputs: &[Tensor],
    upstream: &[(&Node, Tensor)],
) -> Vec<Option<Tensor>> {
    let Some(backward) = definition.backward.as_ref().and_then(|any| any.downcast_ref()) else {
        return vec![None; inputs.len()];
    };
    // Made again, the outputs merge with the originals when the step is planned.
    let outputs = call(definition, &Vec::from_iter(inputs));
    // An empty batch gives a shared input a gradient too, and no kernel can be launched on nothing.
    if outputs.iter().all(|output| output.numel() == 0) {
        return inputs.iter().map(|input| Some(input.zeros_like())).collect();
    }
    let mut sums: Vec<Option<Tensor>> = vec![None; outputs.len()];
    for (node, gradient) in upstream {
        if let Recipe::Op(Op::Custom { output, .. }) = node.recipe {
            sums[output] =
                Some(sums[output].take().map_or(gradient.cast(DType::F32), |sum| sum + gradient));
        }
    }
    let names: Vec<String> =
        definition.outputs.iter().map(|port| format!("d{}", port.name)).collect();
    let sums = sums.into_iter().zip(&outputs).map(|(sum, y)| sum.unwrap_or_else(|| y.zeros_like()));
    let ports = definition.inputs.iter().chain(&definition.outputs).map(|port| &port.name[..]);
    let mut given: Vec<(&str, Tensor)> =
        ports.zip(inputs.iter().chain(&outputs).cloned()).collect();
    given.extend(names.iter().map(String::as_str).zip(sums));
    let given = Named(given);

    let found: Vec<(&str, Tensor)> = match backward {
        Backward::Code(code) => code(&given),
        Backward::Operator(other) => {
            let operands: Vec<&Tensor> =
                other.inputs.iter().map(|port| &given[&port.name]).collect();
            other.outputs.iter().map(|port| &port.name[..]).zip(call(other, &operands)).collect()
        }
    };
    let mut gradients = vec![None; inputs.len()];
    for (name, gradient) in found {
        let is_of = |port: &Port| name.strip_prefix('d') == Some(&port.name);
        let position = definition.inputs.iter().position(is_of);
        let fits =
            |&at: &usize| gradient.shape() == inputs[at].shape() && gradient.dtype().is_float();
        let Some(position) = position.filter(fits) else {
            panic!(
                "{}: its backward gives `{name}` as {gradient:?}, which fits no input",
                definition.name
            );
        };
        gradients[position] = Some(gradient.cast(DType::F32));
    }
    gradients
}

pub(in crate::tensor) fn missing_gradient(
    definition: &Custom,
    input: usize,
    origin: &Origin,
) -> Error {
    let (name, input) = (&definition.name, &definition.inputs[input].name);
    let cure = match definition.backward {
        Some(_) => format!("its backward has to give `d{input}`"),
        None => "give it a backward".into(),
    };
    let message = format!(
        "the custom operator `{name}`, called at {origin}, has no gradient for `{input}`; {cure}, \
         or `detach` that input"
    );
    Error::new(ErrorKind::NoGradient, message)
}
