//! The printed form of a program: a line for each operation.
//!
//! `v2 = sum [200 | 300] v0[1, 0] v1[0, 1] : f32[200, 1], output 0; sub mul sum` has the parallel
//! axes before the bar, each operand's strides, and the operators that were fused. Where a value has
//! strips along an inner axis, the strides are of its columns, and those of its rows follow an `@`.

use std::fmt::{Display, Formatter, Result};

use super::{Operation, Program, Storage};

impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        self.operations.iter().try_for_each(|operation| self.print(f, operation))
    }
}

impl Program {
    fn print(&self, f: &mut Formatter<'_>, operation: &Operation) -> Result {
        let list = |numbers: &[usize]| Vec::from_iter(numbers.iter().map(usize::to_string));
        let (parallel, serial) = operation.extents.split_at(operation.parallel);
        let bar = if serial.is_empty() { "" } else { " | " };
        operation.results().try_for_each(|result| write!(f, "v{result} "))?;
        let [parallel, serial] = [parallel, serial].map(|axes| list(axes).join(", "));
        write!(f, "= {} [{parallel}{bar}{serial}]", operation.kind)?;
        for access in operation.reads() {
            let Some(value) = access.value else { continue };
            write!(f, " v{value}{:?}", access.strides)?;
            if access.offset != 0 {
                write!(f, "{:+}", access.offset)?;
            }
            access.row.iter().try_for_each(|row| write!(f, "@{:?}", row.strides))?;
        }
        for value in operation.results().map(|result| &self.values[result]) {
            write!(f, " : {}{:?}", value.dtype, value.shape)?;
            match value.storage {
                Storage::Updated(n) => write!(f, ", updates source {n}")?,
                Storage::Output(n) => write!(f, ", output {n}")?,
                _ if value.transient => write!(f, ", transient")?,
                _ => {}
            }
            if let Some(strip) = value.strip {
                write!(
                    f,
                    ", strips of {} x {} in {} steps",
                    strip.rows,
                    value.pitch(),
                    strip.length
                )?;
            }
        }
        let names = Vec::from_iter(operation.credit.operators.iter().map(|fused| fused.op.name()));
        writeln!(f, "; {}", if names.is_empty() { "copy".into() } else { names.join(" ") })
    }
}
