//! Every piece and every tile of a step, numbered.

use std::fmt::{self, Display, Formatter};
use std::ops::Range;
use std::rc::Rc;

use super::Outline;
use super::pattern::{Cell, Effect, Pattern};
use crate::graph::{DType, aligned};
use crate::plan::intern;
use crate::plan::lower::{Access, Operation, OperationId, Program, ValueId};

pub(in crate::plan) type PieceId = usize;
pub(in crate::plan) type TileId = usize;

#[derive(Clone, Debug)]
pub(in crate::plan) struct Piece {
    pub value: ValueId,
    /// Where it would lie if its value's pieces lay side by side.
    pub elements: Range<usize>,
    /// See [`Strip::rows`](crate::plan::lower::Strip::rows).
    pub rows: usize,
    /// Which strip of an inner axis it belongs to, if that is known.
    pub strip: Option<usize>,
    pub dtype: DType,
    pub is_in_arena: bool,
}

impl Piece {
    pub fn bytes(&self) -> u64 {
        aligned(self.elements.len(), self.dtype)
    }

    /// The elements in one of its rows.
    pub fn width(&self) -> usize {
        self.elements.len() / self.rows
    }

    /// An access to the value, as one to this piece's own memory.
    pub fn localize(&self, access: &Access) -> Access {
        let start = (self.elements.start / self.rows) as i64;
        let mut local = Access::position(access.offset - start, access.strides.clone());
        access.row.iter().for_each(|row| local.add(row, self.width() as i64));
        local
    }

    /// Where it lies in its value.
    pub fn span(&self) -> Range<u64> {
        let size = self.dtype.bytes();
        self.elements.start as u64 * size..self.elements.end as u64 * size
    }
}

/// A cell of one operation.
struct Tile {
    operation: OperationId,
    /// In [`Tiling::touched`], where the pieces that it writes begin, those that it reads in the
    /// arena, and the other ones that it reads, and where they end.
    bounds: [u32; 4],
}

#[derive(Default)]
pub(in crate::plan) struct Tiling {
    pub pieces: Vec<Piece>,
    /// For each value, in order of address.
    pub pieces_of: Vec<Range<PieceId>>,
    /// For each operation. Tiles that write one piece have to run in this order.
    pub tiles_of: Vec<Range<TileId>>,
    /// The most elements that a piece was meant to have.
    pub piece_len: usize,
    /// Whether any value has several strips.
    pub has_strips: bool,
    tiles: Vec<Tile>,
    touched: Vec<PieceId>,
    patterns: Vec<Rc<Pattern>>,
}

impl Tiling {
    pub fn new(program: &Program, outline: &Outline) -> Self {
        let (patterns, piece_len) = (outline.patterns.clone(), outline.piece_len);
        let mut tiling =
            Self { patterns, piece_len, has_strips: outline.has_strips, ..Self::default() };
        for (value, partition) in outline.partitions.iter().enumerate() {
            let (first, is_in_arena) = (tiling.pieces.len(), program.is_in_arena(value));
            if let Some(partition) = partition {
                let (dtype, rows) = (partition.dtype, partition.rows);
                tiling.pieces.extend(partition.cuts.windows(2).map(|cut| {
                    let elements = cut[0] * rows..cut[1] * rows;
                    let strip = partition.between_strips.partition_point(|&start| start <= cut[0]);
                    let strip = strip.checked_sub(1).filter(|_| rows > 1);
                    Piece { value, elements, rows, strip, dtype, is_in_arena }
                }));
            }
            tiling.pieces_of.push(first..tiling.pieces.len());
        }
        for (id, (operation, pattern)) in
            program.operations.iter().zip(&outline.patterns).enumerate()
        {
            let first = tiling.tiles.len();
            pattern.cells.iter().for_each(|cell| tiling.add_tile(id, operation, cell));
            tiling.tiles_of.push(first..tiling.tiles.len());
        }
        tiling
    }

    fn add_tile(&mut self, id: OperationId, operation: &Operation, cell: &Cell) {
        let (start, results) = (self.touched.len(), operation.result_count());
        let mut bounds = [start as u32; 4];
        let groups = [
            (0..results, None),
            (results..cell.pieces.len(), Some(true)),
            (results..cell.pieces.len(), Some(false)),
        ];
        for (group, (accesses, in_arena)) in groups.into_iter().enumerate() {
            for at in accesses {
                let Some(piece) = self.piece_at(operation, cell, at) else { continue };
                if in_arena.is_none_or(|wanted| self.pieces[piece].is_in_arena == wanted)
                    && !self.touched[start..].contains(&piece)
                {
                    self.touched.push(piece);
                }
            }
            bounds[group + 1] = self.touched.len() as u32;
        }
        self.tiles.push(Tile { operation: id, bounds });
    }

    /// The piece that one of a cell's accesses stays in.
    pub fn piece_at(&self, operation: &Operation, cell: &Cell, access: usize) -> Option<PieceId> {
        Some(self.pieces_of[operation.accesses[access].value?].start + cell.pieces[access]?)
    }

    pub fn tile_count(&self) -> usize {
        self.tiles.len()
    }

    pub fn is_cut(&self, value: ValueId) -> bool {
        self.pieces_of[value].len() > 1
    }

    pub fn operation(&self, tile: TileId) -> OperationId {
        self.tiles[tile].operation
    }

    pub fn cell(&self, tile: TileId) -> &Cell {
        let operation = self.operation(tile);
        &self.patterns[operation].cells[tile - self.tiles_of[operation].start]
    }

    fn groups(&self, tile: TileId, groups: Range<usize>) -> &[PieceId] {
        let bounds = &self.tiles[tile].bounds;
        &self.touched[bounds[groups.start] as usize..bounds[groups.end] as usize]
    }

    /// A piece of each result. The same tiles write all of them.
    pub fn writes(&self, tile: TileId) -> &[PieceId] {
        self.groups(tile, 0..1)
    }

    /// Each piece once, as in the next three.
    pub fn reads(&self, tile: TileId) -> &[PieceId] {
        self.groups(tile, 1..3)
    }

    pub fn arena_reads(&self, tile: TileId) -> &[PieceId] {
        self.groups(tile, 1..2)
    }

    pub fn arena_writes(&self, tile: TileId) -> &[PieceId] {
        let writes = self.writes(tile);
        if self.pieces[writes[0]].is_in_arena { writes } else { &[] }
    }

    pub fn touches(&self, tile: TileId) -> &[PieceId] {
        self.groups(tile, 0..3)
    }

    /// The first piece of a value that a tile touches.
    pub fn piece_of(&self, tile: TileId, value: ValueId) -> Option<&Piece> {
        self.touches(tile)
            .iter()
            .map(|&piece| &self.pieces[piece])
            .find(|piece| piece.value == value)
    }

    /// Gives each tile that clears a piece the time of the first that adds to it, which is the next.
    pub fn clear_just_in_time(&self, operation: OperationId, times: &mut [f64]) {
        for next in self.tiles_of[operation].clone().skip(1) {
            let tile = next - 1;
            if self.cell(tile).effect == Effect::Clear && self.writes(tile) == self.writes(next) {
                times[tile] = times[next];
            }
        }
    }

    /// `v3.1` is the second piece of the value `v3`.
    pub fn name(&self, piece: PieceId) -> String {
        let value = self.pieces[piece].value;
        format!("v{value}.{}", piece - self.pieces_of[value].start)
    }

    /// What a tile writes, its box, and what it reads.
    pub fn describe(&self, tile: TileId) -> String {
        let names =
            |pieces: &[PieceId]| Vec::from_iter(pieces.iter().map(|&p| self.name(p))).join(" ");
        let Cell { ranges, effect, .. } = self.cell(tile);
        let sign = if *effect == Effect::Accumulate { "+=" } else { "=" };
        let line =
            format!("{} {sign} {ranges:?} {}", names(self.writes(tile)), names(self.reads(tile)));
        line.trim_end().to_owned()
    }
}

/// Each pattern's tiles are listed once, for the first operation that has it.
impl Display for Tiling {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut known = Vec::new();
        for (pattern, tiles) in self.patterns.iter().zip(&self.tiles_of) {
            let (count, result) = (known.len(), self.pieces[self.writes(tiles.start)[0]].value);
            let number = intern(&mut known, Rc::as_ptr(pattern));
            writeln!(f, "v{result}: pattern {number}")?;
            for tile in tiles.clone().filter(|_| number == count) {
                writeln!(f, "  {}", self.describe(tile))?;
            }
        }
        Ok(())
    }
}
