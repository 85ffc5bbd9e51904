//! Fills the holes in a kernel file.
//!
//! A hole is written `/*{NAME}*/`. Every operation is printed as a call to a function of
//! `math.wgsl` and `math.cu`, so the two languages differ only in how a name is declared.

use super::dispatch::{ArgumentLayout, Field};
use crate::graph::kernel::{Bounds, Instruction, Kernel, KernelKind, RESULT, Register};
use crate::graph::{Custom, DType, ReduceOp};

/// A kernel language and its files.
pub(in crate::device) struct Dialect {
    /// Whether a thread takes [four points](super::quads) at a time.
    pub by_quads: bool,
    /// What comes before the name of a local constant.
    pub declare: &'static str,
    /// The declaration of a binding, whose number stands for each `#`.
    pub binding: &'static str,
    /// Stands in for the declaration of binding 0 if the result is 16-bit.
    pub narrow_result: &'static str,
    /// The files that come before every kernel. Only `common` has holes.
    pub library: [&'static str; 2],
    pub common: &'static str,
    pub element: &'static str,
    pub map: &'static str,
    pub reduce: &'static str,
    pub scatter: &'static str,
    pub matmul: &'static str,
    /// The source of a custom operator, given the binding of each port.
    pub custom: fn(&Custom, &[usize]) -> String,
}

pub(in crate::device) fn source(kernel: &Kernel, dialect: &Dialect) -> String {
    if let Some(definition) = &kernel.custom {
        let bindings: Vec<usize> =
            kernel.operands.iter().filter_map(|operand| operand.binding).collect();
        return (dialect.custom)(definition, &bindings);
    }
    dialect.library.join("\n") + "\n" + &stage_source(kernel, dialect)
}

/// All of a kernel but the library.
pub(super) fn stage_source(kernel: &Kernel, dialect: &Dialect) -> String {
    let layout = ArgumentLayout::of(kernel, dialect.by_quads);
    let mut printer = Printer { kernel, dialect, layout, lines: Vec::new() };
    let narrow = kernel.operands[RESULT].narrow;
    let bindings = (0..kernel.bindings()).map(|n| match narrow {
        Some(_) if n == RESULT => dialect.narrow_result.to_owned(),
        _ => dialect.binding.replace('#', &n.to_string()),
    });
    let store = narrow.map_or("memory0[address] = word".into(), |dtype| {
        format!("store_half(address, narrow_{dtype}(word))")
    });
    let mut holes = vec![
        ("STORE", store),
        ("BINDINGS", bindings.collect::<Vec<_>>().join("\n")),
        ("ARGUMENTS", layout.len().to_string()),
    ];
    let files = match kernel.kind {
        KernelKind::Map => [dialect.element, dialect.map],
        KernelKind::Reduce(_) => [dialect.element, dialect.reduce],
        KernelKind::Scatter => [dialect.element, dialect.scatter],
        KernelKind::Matmul => ["", dialect.matmul],
        KernelKind::Custom | KernelKind::Chain => unreachable!("it has its own source"),
    };
    if kernel.kind == KernelKind::Matmul {
        printer.positions("batch", 0..kernel.rank - 3);
        printer.addresses("address", kernel.rank - 3);
        let matrices = ["RESULT", "LEFT", "RIGHT"].into_iter().enumerate();
        holes.extend(matrices.map(|(access, hole)| (hole, printer.load(access, "address"))));
    } else {
        printer.positions("result", 0..kernel.parallel);
        printer.positions("term", kernel.parallel..kernel.rank);
        if dialect.by_quads {
            holes
                .extend([("LOADS", printer.quads()), ("RESULT_LAYOUT", printer.layout_of(RESULT))]);
        } else {
            printer.addresses("address", kernel.rank);
        }
        printer.element();
        let dtype = kernel.body.dtype(kernel.body.value);
        let op = if let KernelKind::Reduce(op) = kernel.kind { op } else { ReduceOp::Sum };
        let combine = function(op.combiner(), dtype);
        holes.extend([
            ("COMBINE", format!("word_{dtype}({combine}(as_{dtype}(a), as_{dtype}(b)))")),
            ("IDENTITY", format!("{:#x}u", op.identity(dtype))),
        ]);
    }
    holes.push(("EXPRESSION", printer.lines.join("\n    ")));
    fill(&[dialect.common, files[0], files[1]].join("\n"), &holes)
}

/// Fills the holes in the order given.
pub(super) fn fill(template: &str, holes: &[(&str, String)]) -> String {
    let fill_one = |text: String, (name, filling): &(&str, String)| {
        text.replace(&format!("/*{{{name}}}*/"), filling)
    };
    holes.iter().fold(template.to_owned(), fill_one)
}

/// Such as `add_f32`, after the type of the operands.
fn function(op: impl std::fmt::Debug, dtype: DType) -> String {
    format!("{op:?}_{dtype}").to_lowercase()
}

struct Printer<'a> {
    kernel: &'a Kernel,
    dialect: &'a Dialect,
    layout: ArgumentLayout,
    lines: Vec<String>,
}

impl Printer<'_> {
    fn define(&mut self, name: &str, value: &str) {
        self.lines.push(format!("{} {name} = {value};", self.dialect.declare));
    }

    fn field(&self, access: usize, field: Field) -> String {
        format!("argument({})", self.layout.field(access, field))
    }

    /// The word that a register gets from an element.
    fn load(&self, access: usize, address: &str) -> String {
        let operand = self.kernel.operands[access];
        let binding = operand.binding.expect("a load has a binding");
        let Some(dtype) = operand.narrow else { return format!("memory{binding}[{address}]") };
        let word = match binding {
            RESULT => format!("result_word({address} >> 1u)"),
            _ => format!("memory{binding}[{address} >> 1u]"),
        };
        format!("widen_{dtype}(half_of({word}, {address}))")
    }

    /// Defines `i<axis>` for some axes, from their row-major position.
    fn positions(&mut self, flat: &str, axes: std::ops::Range<usize>) {
        let mut rest = flat.to_owned();
        for axis in axes.clone().rev() {
            if axis == axes.start {
                self.define(&format!("i{axis}"), &rest);
            } else {
                let extent = format!("argument({})", self.layout.extent(axis));
                let quotient = match self.layout.reciprocal(axis) {
                    Some(at) => format!("quotient_by({rest}, {at})"),
                    None => format!("quotient({rest}, {extent})"),
                };
                self.define(&format!("q{axis}"), &quotient);
                self.define(&format!("i{axis}"), &format!("{rest} - q{axis} * {extent}"));
                rest = format!("q{axis}");
            }
        }
    }

    /// Defines `<name><access>` for every access, from the first `rank` positions.
    fn addresses(&mut self, name: &str, rank: usize) {
        for access in 0..self.layout.accesses {
            let address = (0..rank).fold(self.field(access, Field::Offset), |sum, axis| {
                format!("advance({sum}, i{axis}, {})", self.field(access, Field::Stride(axis)))
            });
            self.define(&format!("{name}{access}"), &address);
        }
    }

    /// Returns the lines so far, and those that load whole quads. Then it defines the addresses of
    /// the quad's `point`.
    fn quads(&mut self) -> String {
        let operands = &self.kernel.operands;
        self.addresses("first", self.kernel.rank);
        self.define("count", &format!("min_i32(first{}, QUAD)", operands.len()));
        let step = |printer: &Self, access| format!("argument({})", printer.layout.step(access));
        for (access, operand) in operands.iter().enumerate().skip(1) {
            if let Some(binding) = operand.binding.filter(|_| self.is_loaded_by_quads(access)) {
                let (layout, step) = (self.layout_of(access), step(self, access));
                let load = format!("load<{layout}>(memory{binding}, first{access}, {step}, count)");
                self.define(&format!("quad{access}"), &load);
            }
        }
        let loads = std::mem::take(&mut self.lines).join("\n    ");
        for access in 0..operands.len() {
            self.define(
                &format!("address{access}"),
                &format!("advance(first{access}, point, {})", step(self, access)),
            );
        }
        loads
    }

    fn is_loaded_by_quads(&self, access: usize) -> bool {
        self.dialect.by_quads && self.kernel.operands[access].bounds == Bounds::Inside
    }

    fn layout_of(&self, access: usize) -> String {
        let narrow = self.kernel.operands[access].narrow;
        narrow.map_or("Words".into(), |dtype| format!("Halves<widen_{dtype}, narrow_{dtype}>"))
    }

    /// Defines `value`, `address` and `live` from the addresses.
    fn element(&mut self) {
        let body = &self.kernel.body;
        let mut gates = vec!["true".to_owned()];
        for (register, &(instruction, dtype)) in body.instructions.iter().enumerate() {
            let value = match instruction {
                Instruction::Literal(word) => format!("as_{dtype}({word:#x}u)"),
                Instruction::Scalar(n) => {
                    format!("as_{dtype}(word_i32(argument({})))", self.layout.scalar(n))
                }
                Instruction::Index(access) => format!("address{access}"),
                Instruction::Load { access, .. } if self.is_loaded_by_quads(access) => {
                    format!("as_{dtype}(quad{access}.at[point])")
                }
                Instruction::Load { access, displacement } => {
                    let address = self.checked_address(access, displacement, &mut gates);
                    format!("as_{dtype}({})", self.load(access, &address))
                }
                Instruction::Unary(op, a) => format!("{}(r{a})", function(op, body.dtype(a))),
                Instruction::Binary(op, a, b) => {
                    format!("{}(r{a}, r{b})", function(op, body.dtype(a)))
                }
                Instruction::Select(condition, a, b) => {
                    format!("select_{dtype}(r{condition}, r{a}, r{b})")
                }
            };
            self.define(&format!("r{register}"), &value);
        }
        let address = self.checked_address(RESULT, body.displacement, &mut gates);
        self.define("value", &format!("word_{}(r{})", body.dtype(body.value), body.value));
        self.define("address", &address);
        self.define("live", &gates.join(" && "));
    }

    /// An address that is safe to use. A gated access also adds its condition to `gates`.
    fn checked_address(
        &self,
        access: usize,
        displacement: Option<Register>,
        gates: &mut Vec<String>,
    ) -> String {
        let address = match displacement {
            Some(register) => format!("add_i32(address{access}, r{register})"),
            None => format!("address{access}"),
        };
        let bounds = self.kernel.operands[access].bounds;
        if bounds == Bounds::Gated {
            let [from, to] = [Field::GateFrom, Field::GateTo].map(|end| self.field(access, end));
            gates.push(format!("between({address}, {from}, {to})"));
        }
        match bounds {
            Bounds::Inside => address,
            _ => format!("max_i32(0, min_i32({address}, {}))", self.field(access, Field::Last)),
        }
    }
}
