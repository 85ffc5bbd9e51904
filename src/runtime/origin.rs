//! What a node takes from its surroundings: the line of the user's program, and a hint.

use std::cell::Cell;
use std::fmt;
use std::panic::Location;
use std::thread::LocalKey;

use crate::graph::Hint;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Origin {
    pub line: &'static Location<'static>,
    /// Whether the node is part of that line's gradient.
    pub backward: bool,
}

thread_local! {
    static PINNED: Cell<Option<Origin>> = const { Cell::new(None) };
    static HINT: Cell<Option<Hint>> = const { Cell::new(None) };
}

/// Sets a thread's variable while `build` runs, even if that panics.
fn with<V: Copy, T>(
    variable: &'static LocalKey<Cell<V>>,
    value: V,
    build: impl FnOnce() -> T,
) -> T {
    struct Restore<V: Copy + 'static>(&'static LocalKey<Cell<V>>, V);
    impl<V: Copy> Drop for Restore<V> {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }
    let _restore = Restore(variable, variable.replace(value));
    build()
}

impl Hint {
    /// Applies the hint to whatever the planner stores of the tensors that `build` makes on this
    /// thread. An inner scope, or a hint on a tensor, takes precedence.
    pub fn scope<T>(self, build: impl FnOnce() -> T) -> T {
        with(&HINT, Some(self), build)
    }

    pub(super) fn current() -> Option<Self> {
        HINT.get()
    }
}

impl Origin {
    #[track_caller]
    pub fn caller() -> Self {
        PINNED.get().unwrap_or(Self { line: Location::caller(), backward: false })
    }

    /// Gives this origin to all nodes that `build` makes. `#[track_caller]` stops at a closure.
    pub fn pin<T>(self, build: impl FnOnce() -> T) -> T {
        with(&PINNED, Some(self), build)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.backward { "backward of " } else { "" };
        write!(f, "{prefix}{}:{}", self.line.file(), self.line.line())
    }
}
