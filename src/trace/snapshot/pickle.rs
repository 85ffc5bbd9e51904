//! Python's pickle format, read as data. It has no way to call anything, and an object that the file
//! shares stays one object, which is why a pickle library that builds a tree will not do.

use std::cell::Cell;

use super::{damaged, too_large};
use crate::{Error, Result};

/// A gigabyte of objects: several million events.
const MAX_OBJECTS: usize = 1 << 25;

/// The most events and blocks that a reader may keep, on all devices. A reference of two bytes may
/// stand for either, and they take hundreds.
const MAX_ROWS: usize = 1 << 23;

/// How many entries a reader may visit for each byte of the file. An honest snapshot needs under two,
/// but one that repeats a long list could take for ever.
const VISITS_PER_BYTE: u64 = 16;

/// An object of a [`Pickle`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Id(u32);

enum Object<'a> {
    Integer(i128),
    Text(&'a str),
    /// A list or a tuple.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// Plain data that no snapshot field has, such as a float.
    Other,
}

pub(super) struct Pickle<'a> {
    objects: Vec<Object<'a>>,
    visits_left: Cell<u64>,
    rows_left: Cell<usize>,
}

impl<'a> Pickle<'a> {
    /// Reads protocols 2 to 5, and returns the outermost object too.
    pub fn parse(file: &'a [u8]) -> Result<(Self, Id)> {
        let mut machine = Machine { rest: file, ..Machine::default() };
        let root = machine.run()?;
        let visits_left = Cell::new(file.len() as u64 * VISITS_PER_BYTE);
        Ok((Self { objects: machine.objects, visits_left, rows_left: MAX_ROWS.into() }, root))
    }

    fn object(&self, id: Id) -> &Object<'a> {
        &self.objects[id.0 as usize]
    }

    /// Accounts for work that the file's contents cause.
    pub fn visit(&self, entries: usize) -> Result<()> {
        let left = self.visits_left.get().checked_sub(entries as u64);
        self.visits_left.set(left.ok_or_else(|| damaged("it repeats its own contents too often"))?);
        Ok(())
    }

    /// Accounts for memory that the file's contents take, before it is taken.
    pub fn keep(&self, rows: usize) -> Result<()> {
        let left = self.rows_left.get().checked_sub(rows);
        self.rows_left.set(left.ok_or_else(|| too_large("events and blocks"))?);
        Ok(())
    }

    pub fn is_list(&self, id: Id) -> bool {
        matches!(self.object(id), Object::List(_))
    }

    /// The items of a list. `what` names it in an error.
    pub fn list(&self, id: Id, what: &str) -> Result<&[Id]> {
        let Object::List(items) = self.object(id) else {
            return Err(damaged(format_args!("{what} is not a list")));
        };
        self.visit(items.len()).map(|()| &items[..])
    }

    pub fn dict(&self, id: Id, what: &'static str) -> Result<Dict<'_, 'a>> {
        let Object::Dict(entries) = self.object(id) else {
            return Err(damaged(format_args!("{what} is not a dictionary")));
        };
        self.visit(entries.len()).map(|()| Dict { pickle: self, entries, what })
    }
}

pub(super) struct Dict<'p, 'a> {
    pickle: &'p Pickle<'a>,
    entries: &'p [Id],
    what: &'static str,
}

impl<'p, 'a> Dict<'p, 'a> {
    pub fn get(&self, key: &str) -> Option<Id> {
        let is_key = |id| matches!(self.pickle.object(id), Object::Text(text) if *text == key);
        self.entries.rchunks_exact(2).find(|entry| is_key(entry[0])).map(|entry| entry[1])
    }

    pub fn text(&self, key: &str) -> Option<&'a str> {
        match self.pickle.object(self.get(key)?) {
            Object::Text(text) => Some(text),
            _ => None,
        }
    }

    /// A field that is a size, an address or a count.
    pub fn number(&self, key: &str) -> Option<u64> {
        match self.pickle.object(self.get(key)?) {
            Object::Integer(number) => u64::try_from(*number).ok(),
            _ => None,
        }
    }

    pub fn required_number(&self, key: &str) -> Result<u64> {
        self.number(key).ok_or_else(|| damaged(format_args!("{} has no valid `{key}`", self.what)))
    }

    /// The items of a field, or none if it is absent or `None`.
    pub fn list(&self, key: &str) -> Result<&'p [Id]> {
        match self.get(key).filter(|&id| !matches!(self.pickle.object(id), Object::Other)) {
            Some(id) => self.pickle.list(id, &format!("`{key}`")),
            None => Ok(&[]),
        }
    }
}

/// The opcodes, by their names in Python's `pickletools`.
mod op {
    pub const MARK: u8 = b'(';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const STOP: u8 = b'.';
    pub const POP: u8 = b'0';
    pub const POP_MARK: u8 = b'1';
    pub const BINBYTES: u8 = b'B';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const BINFLOAT: u8 = b'G';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const NONE: u8 = b'N';
    pub const BINUNICODE: u8 = b'X';
    pub const EMPTY_LIST: u8 = b']';
    pub const APPEND: u8 = b'a';
    pub const GLOBAL: u8 = b'c';
    pub const APPENDS: u8 = b'e';
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const SETITEM: u8 = b's';
    pub const TUPLE: u8 = b't';
    pub const SETITEMS: u8 = b'u';
    pub const EMPTY_DICT: u8 = b'}';
    pub const PROTO: u8 = 0x80;
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE3: u8 = 0x87;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8a;
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const BINUNICODE8: u8 = 0x8d;
    pub const EMPTY_SET: u8 = 0x8f;
    pub const ADDITEMS: u8 = 0x90;
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const MEMOIZE: u8 = 0x94;
    pub const FRAME: u8 = 0x95;
}

pub(crate) fn is_pickle(file: &[u8]) -> bool {
    file.first() == Some(&op::PROTO)
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    /// The stack's height at each open mark.
    marks: Vec<usize>,
    memo: Vec<Id>,
}

fn malformed() -> Error {
    damaged("its pickle is malformed")
}

impl<'a> Machine<'a> {
    fn run(&mut self) -> Result<Id> {
        loop {
            let held = self.stack.len().max(self.marks.len()).max(self.memo.len());
            if self.objects.len().max(held) >= MAX_OBJECTS {
                return Err(too_large("objects"));
            }
            match self.take(1)?[0] {
                op::STOP => return self.stack.pop().ok_or_else(malformed),
                opcode => self.execute(opcode)?,
            }
        }
    }

    fn execute(&mut self, opcode: u8) -> Result<()> {
        let object = match opcode {
            op::NONE | op::NEWTRUE | op::NEWFALSE => Object::Other,
            op::BINFLOAT => self.take(8).map(|_| Object::Other)?,
            op::SHORT_BINBYTES => self.counted(1).map(|_| Object::Other)?,
            op::BINBYTES => self.counted(4).map(|_| Object::Other)?,
            op::BININT1 => Object::Integer(self.unsigned(1)?.into()),
            op::BININT2 => Object::Integer(self.unsigned(2)?.into()),
            op::BININT => signed(self.take(4)?),
            op::LONG1 => signed(self.counted(1)?),
            op::SHORT_BINUNICODE => text(self.counted(1)?),
            op::BINUNICODE => text(self.counted(4)?),
            op::BINUNICODE8 => text(self.counted(8)?),
            op::EMPTY_DICT => Object::Dict(Vec::new()),
            op::EMPTY_LIST | op::EMPTY_TUPLE | op::EMPTY_SET => Object::List(Vec::new()),
            op::TUPLE => Object::List(self.pop_marked()?),
            op::TUPLE1..=op::TUPLE3 => {
                Object::List(self.pop(usize::from(opcode - op::TUPLE1) + 1)?)
            }
            _ => return self.rearrange(opcode),
        };
        self.stack.push(Id(self.objects.len() as u32));
        self.objects.push(object);
        Ok(())
    }

    /// The opcodes that make no object.
    fn rearrange(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            op::PROTO => self.take(1).map(drop),
            op::FRAME => self.take(8).map(drop),
            op::MARK => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            op::POP => self.pop(1).map(drop),
            op::POP_MARK => self.pop_marked().map(drop),
            op::MEMOIZE => self.remember(self.memo.len() as u64),
            op::BINPUT => self.unsigned(1).and_then(|key| self.remember(key)),
            op::LONG_BINPUT => self.unsigned(4).and_then(|key| self.remember(key)),
            op::BINGET => self.unsigned(1).and_then(|key| self.recall(key)),
            op::LONG_BINGET => self.unsigned(4).and_then(|key| self.recall(key)),
            op::APPEND => self.pop(1).and_then(|item| self.extend(item, false)),
            op::SETITEM => self.pop(2).and_then(|entry| self.extend(entry, true)),
            op::APPENDS | op::ADDITEMS => self.pop_marked().and_then(|new| self.extend(new, false)),
            op::SETITEMS => self.pop_marked().and_then(|entries| self.extend(entries, true)),
            op::GLOBAL | op::STACK_GLOBAL => Err(Error::invalid(format!(
                "this is not a PyTorch snapshot, which is plain data: its pickle would run {:?}. \
                 Nothing was run",
                self.global_name(opcode)
            ))),
            _ => Err(Error::invalid(format!(
                "this is not a PyTorch snapshot, which is plain data: its pickle has the opcode \
                 {opcode:#04x}. Nothing was run"
            ))),
        }
    }

    fn global_name(&self, opcode: u8) -> String {
        let parts: Vec<&[u8]> = match opcode {
            op::GLOBAL => self.rest.split(|&byte| byte == b'\n').take(2).collect(),
            _ => (self.stack[self.stack.len().saturating_sub(2)..].iter())
                .map(|id| match self.objects[id.0 as usize] {
                    Object::Text(text) => text.as_bytes(),
                    _ => b"?",
                })
                .collect(),
        };
        let parts = parts.iter().map(|part| String::from_utf8_lossy(&part[..part.len().min(80)]));
        Vec::from_iter(parts).join(".")
    }

    fn take(&mut self, len: u64) -> Result<&'a [u8]> {
        let taken = usize::try_from(len).ok().and_then(|len| self.rest.split_off(..len));
        taken.ok_or_else(|| Error::invalid("the snapshot is cut short"))
    }

    fn unsigned(&mut self, width: u64) -> Result<u64> {
        Ok(self.take(width)?.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte)))
    }

    /// Bytes that follow their count.
    fn counted(&mut self, width: u64) -> Result<&'a [u8]> {
        self.unsigned(width).and_then(|len| self.take(len))
    }

    fn pop(&mut self, count: usize) -> Result<Vec<Id>> {
        let height = self.stack.len().checked_sub(count).ok_or_else(malformed)?;
        Ok(self.stack.drain(height..).collect())
    }

    fn pop_marked(&mut self) -> Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|height| self.stack.len().checked_sub(height));
        self.pop(count.ok_or_else(malformed)?)
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    /// Python and PyTorch both number what they remember in order.
    fn remember(&mut self, key: u64) -> Result<()> {
        let top = self.top()?;
        if key == self.memo.len() as u64 {
            self.memo.push(top);
        } else {
            *self.memo.get_mut(key as usize).ok_or_else(malformed)? = top;
        }
        Ok(())
    }

    fn recall(&mut self, key: u64) -> Result<()> {
        self.stack.push(*self.memo.get(key as usize).ok_or_else(malformed)?);
        Ok(())
    }

    fn extend(&mut self, new: Vec<Id>, are_entries: bool) -> Result<()> {
        let top = self.top()?;
        match &mut self.objects[top.0 as usize] {
            Object::List(items) if !are_entries => items.extend(new),
            Object::Dict(entries) if are_entries && new.len().is_multiple_of(2) => {
                entries.extend(new)
            }
            _ => return Err(malformed()),
        }
        Ok(())
    }
}

/// An integer in two's complement, least significant byte first.
fn signed(bytes: &[u8]) -> Object<'static> {
    let sign = -i128::from(bytes.last().is_some_and(|&byte| byte >= 0x80));
    match bytes.len() {
        0..=15 => {
            Object::Integer(bytes.iter().rfold(sign, |high, &byte| high << 8 | i128::from(byte)))
        }
        _ => Object::Other,
    }
}

/// Python keeps the undecodable bytes of a path as surrogates. Text ends before the first.
fn text(bytes: &[u8]) -> Object<'_> {
    Object::Text(bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid()))
}
