//! The line of the user's program that a node comes from.

use std::cell::Cell;
use std::fmt;
use std::panic::Location;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Origin {
    pub line: &'static Location<'static>,
    /// Whether the node is part of that line's gradient.
    pub backward: bool,
}

thread_local! {
    static PINNED: Cell<Option<Origin>> = const { Cell::new(None) };
}

impl Origin {
    #[track_caller]
    pub fn caller() -> Self {
        PINNED.get().unwrap_or(Self { line: Location::caller(), backward: false })
    }

    /// Gives this origin to all nodes that `build` makes. `#[track_caller]` stops at a closure.
    pub fn pin<T>(self, build: impl FnOnce() -> T) -> T {
        struct Restore(Option<Origin>);
        impl Drop for Restore {
            fn drop(&mut self) {
                PINNED.set(self.0);
            }
        }
        let _restore = Restore(PINNED.replace(Some(self)));
        build()
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.backward { "backward of " } else { "" };
        write!(f, "{prefix}{}:{}", self.line.file(), self.line.line())
    }
}
