//! A call of a custom operator.
//!
//! Each output is an operation of its own, whose one axis counts *rows*: positions along the
//! parallel axes. So the passes see nothing new, and any output can be recomputed alone. The first
//! of them to run writes the others too, which then have nothing left to do.

use std::sync::Arc;

use crate::graph::kernel::WORKGROUP;
use crate::graph::{Custom, Limits, Port, Shapes};

#[derive(Debug)]
pub(super) struct Call {
    /// Shared by the operations of one call.
    pub id: usize,
    pub definition: Arc<Custom>,
    pub output: usize,
    pub input_shapes: Vec<Vec<usize>>,
}

/// Some rows of a call, as one launch sees them.
pub(super) struct Part<'a> {
    definition: &'a Custom,
    shapes: Shapes<'a>,
}

impl Call {
    pub fn rows(&self) -> usize {
        let shapes = self.definition.shapes(self.input_shapes.clone());
        shapes[&self.definition.outputs[0].name][..self.definition.parallel_axes].iter().product()
    }

    /// Whether so many rows are too much for one launch, or give pieces longer than `piece_len`.
    pub fn is_too_much(&self, rows: usize, limits: &Limits, piece_len: usize) -> bool {
        let part = self.part(rows);
        // No cut saves the scratch that even one row needs.
        let most_scratch = limits.binding_elements().min(piece_len + self.part(1).scratch());
        part.largest_output() > piece_len
            || part.scratch() > most_scratch
            || part.flops() > limits.work
    }

    /// The parallel axes have length one, but for the last, which has all the rows.
    pub fn part(&self, rows: usize) -> Part<'_> {
        let definition = &*self.definition;
        let mut shapes = definition.shapes(self.input_shapes.clone());
        let ports = definition.inputs.iter().chain(&definition.outputs);
        for (_, (_, shape)) in ports.zip(&mut shapes.0).filter(|(port, _)| port.is_split) {
            if let [outer @ .., last] = &mut shape[..definition.parallel_axes] {
                outer.fill(1);
                *last = rows;
            }
        }
        if let Some((port, len)) = &definition.scratch {
            let len = len(&shapes);
            shapes.0.push((&port.name, vec![len]));
        }
        Part { definition, shapes }
    }
}

impl Part<'_> {
    pub fn shape(&self, port: &Port) -> &[usize] {
        &self.shapes[&port.name]
    }

    pub fn len(&self, port: &Port) -> usize {
        self.shape(port).iter().product()
    }

    pub fn elements(&self) -> u64 {
        self.definition.ports().map(|port| self.len(port) as u64).sum()
    }

    fn largest_output(&self) -> usize {
        self.definition.outputs.iter().map(|port| self.len(port)).max().unwrap_or(0)
    }

    fn scratch(&self) -> usize {
        self.definition.scratch.as_ref().map_or(0, |(port, _)| self.len(port))
    }

    pub fn flops(&self) -> u64 {
        self.definition.flops.map_or_else(|| self.elements(), |flops| flops(&self.shapes) as u64)
    }

    pub fn groups(&self) -> usize {
        let one_thread_each = || self.len(&self.definition.outputs[0]).div_ceil(WORKGROUP);
        self.definition.groups.map_or_else(one_thread_each, |groups| groups(&self.shapes))
    }
}
