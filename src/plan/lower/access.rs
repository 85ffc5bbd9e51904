//! The addresses that a loop nest takes in a value.

use std::ops::Range;

use super::ValueId;
use crate::graph::kernel::Bounds;

/// How a loop nest addresses a value, in row-major elements of the whole value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::plan) struct Access {
    /// `None` where the address itself is wanted.
    pub value: Option<ValueId>,
    pub offset: i64,
    pub strides: Vec<i64>,
    pub bounds: Bounds,
    /// The least and the most that index data, or the position in a composite's row, can add.
    pub reach: [i64; 2],
    pub overhangs: Vec<Overhang>,
    /// If the value has several [rows](super::Strip::rows), the row. All else then describes the column.
    pub row: Option<Box<Access>>,
}

/// An axis of a padded value that an access runs off the ends of. What it reads there is not used,
/// so those points tie it to no other piece.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::plan) struct Overhang {
    /// The position along that axis.
    pub position: Access,
    pub length: i64,
    pub stride: i64,
}

impl Access {
    pub fn plain(value: ValueId, strides: Vec<i64>) -> Self {
        Self { value: Some(value), ..Self::position(0, strides) }
    }

    pub fn position(offset: i64, strides: Vec<i64>) -> Self {
        Self {
            value: None,
            offset,
            strides,
            bounds: Bounds::Inside,
            reach: [0, 0],
            overhangs: Vec::new(),
            row: None,
        }
    }

    /// For a composite's access, how many neighbouring elements each point has.
    pub fn row_width(&self) -> usize {
        self.reach[1] as usize + 1
    }

    /// Applies a change of the nest's axes.
    pub fn change_strides(&mut self, change: &impl Fn(&mut Vec<i64>)) {
        change(&mut self.strides);
        self.overhangs.iter_mut().for_each(|overhang| change(&mut overhang.position.strides));
        self.row.iter_mut().for_each(|row| change(&mut row.strides));
    }

    /// Whether the address changes along an axis.
    pub fn moves_along(&self, axis: usize) -> bool {
        self.strides[axis] != 0 || self.row.as_ref().is_some_and(|row| row.moves_along(axis))
    }

    /// Adds a multiple of another position.
    pub fn add(&mut self, position: &Self, scale: i64) {
        self.offset += scale * position.offset;
        self.strides.iter_mut().zip(&position.strides).for_each(|(sum, part)| *sum += scale * part);
    }

    /// The position that the axes which stay inside give.
    pub fn without_overhangs(&self) -> Self {
        let mut inside = Self::position(self.offset, self.strides.clone());
        self.overhangs.iter().for_each(|each| inside.add(&each.position, -each.stride));
        inside
    }

    /// The address at the first point of a box.
    pub fn start(&self, ranges: &[Range<usize>]) -> i64 {
        let steps = self.strides.iter().zip(ranges);
        self.offset + steps.map(|(stride, range)| stride * range.start as i64).sum::<i64>()
    }

    /// The lowest and highest address that matters over a box.
    pub fn footprint(&self, ranges: &[Range<usize>]) -> [i64; 2] {
        let start = self.start(ranges);
        let [mut low, mut high] = self.reach.map(|reach| start + reach);
        for (stride, range) in self.strides.iter().zip(ranges) {
            let span = stride * (range.len() as i64 - 1);
            low += span.min(0);
            high += span.max(0);
        }
        if self.overhangs.is_empty() {
            return [low, high];
        }
        let [least, most] = self.footprint_without_overhangs(ranges);
        match [low.max(least), high.min(most)] {
            [low, high] if low <= high && !self.is_in_padding(ranges) => [low, high],
            _ => [least; 2],
        }
    }

    /// Whether nothing that it reads over a box is used.
    pub fn is_in_padding(&self, ranges: &[Range<usize>]) -> bool {
        self.overhangs.iter().any(|overhang| {
            let [low, high] = overhang.position.footprint(ranges);
            high < 0 || low >= overhang.length
        })
    }

    /// Another bound: the axes that stay inside, plus each overhanging axis clamped on its own.
    fn footprint_without_overhangs(&self, ranges: &[Range<usize>]) -> [i64; 2] {
        let mut clamped = [0; 2];
        for Overhang { position, length, stride } in &self.overhangs {
            for (sum, end) in clamped.iter_mut().zip(position.footprint(ranges)) {
                *sum += stride * end.clamp(0, length - 1);
            }
        }
        let [low, high] = self.without_overhangs().footprint(ranges);
        [low + clamped[0], high + clamped[1]]
    }

    /// Whether each point has the same address in both, so that one may overwrite the other.
    pub fn coincides_with(&self, other: &Self) -> bool {
        [self.bounds, other.bounds] == [Bounds::Inside; 2]
            && (self.offset, &self.strides, &self.row) == (other.offset, &other.strides, &other.row)
    }
}
