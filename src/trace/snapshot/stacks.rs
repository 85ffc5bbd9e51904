//! What a stack trace says of an allocation: the user's own line, the operator, and the likely role.

use rustc_hash::FxHashMap;

use super::frame::{Author, Frame};
use super::pickle::{Id, Pickle};
use super::{damaged, too_large};
use crate::Result;
use crate::trace::{Kernel, Operator, Phase, Role, Site, Trace};

/// On all devices together: far more than any program has, and few enough to hold.
const MAX_SITES: usize = 1 << 18;

/// Python stops a recursion at a thousand.
const MAX_DEPTH: usize = 1 << 14;

/// C++ names run to kilobytes. Longer text is cut.
const MAX_TEXT_BYTES: usize = 400;

/// The file of what PyTorch's backward thread does, which has no Python line.
const AUTOGRAD: &str = "<autograd>";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Stack {
    pub site: Option<usize>,
    /// Its position among both the operators and the kernels.
    pub operator: Option<usize>,
    pub role: Option<Role>,
    pub phase: Option<Phase>,
    /// Whether it has a Python frame. PyTorch's backward thread has none.
    pub has_line: bool,
    /// Whether its line is a call of `backward()`.
    pub calls_backward: bool,
}

fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

/// Turns lists of frames into the sites and operators of a trace, each once.
pub(super) struct Stacks<'p, 'a> {
    pickle: &'p Pickle<'a>,
    frames: Vec<Frame<'a>>,
    frame_of_object: FxHashMap<Id, usize>,
    frame_of_text: FxHashMap<(&'a str, u32, &'a str), usize>,
    stack_of_object: FxHashMap<Id, Stack>,
    stack_of_frames: FxHashMap<Vec<usize>, Stack>,
    sites: FxHashMap<Site, usize>,
    earlier_sites: usize,
    operators: FxHashMap<Operator, usize>,
}

impl<'p, 'a> Stacks<'p, 'a> {
    /// `earlier_sites` are those of the devices that have been read.
    pub fn new(pickle: &'p Pickle<'a>, earlier_sites: usize) -> Self {
        let (frames, frame_of_object, frame_of_text, stack_of_object) = Default::default();
        let (stack_of_frames, sites, operators) = Default::default();
        Self {
            pickle,
            frames,
            frame_of_object,
            frame_of_text,
            stack_of_object,
            stack_of_frames,
            sites,
            earlier_sites,
            operators,
        }
    }

    /// Reads a `frames` field, whose innermost frame comes first.
    pub fn read(&mut self, list: Option<Id>) -> Result<Stack> {
        let Some(list) = list.filter(|&list| self.pickle.is_list(list)) else {
            return Ok(Stack::default());
        };
        if let Some(&stack) = self.stack_of_object.get(&list) {
            return Ok(stack);
        }
        let objects = self.pickle.list(list, "`frames`")?;
        if objects.len() > MAX_DEPTH {
            return Err(damaged(format_args!("a stack trace has more than {MAX_DEPTH} frames")));
        }
        let frames = objects.iter().map(|&frame| self.frame(frame)).collect::<Result<Vec<_>>>()?;
        let stack = match self.stack_of_frames.get(&frames) {
            Some(&stack) => stack,
            None => self.interpret(&frames)?,
        };
        self.stack_of_frames.insert(frames, stack);
        self.stack_of_object.insert(list, stack);
        Ok(stack)
    }

    fn frame(&mut self, object: Id) -> Result<usize> {
        if let Some(&frame) = self.frame_of_object.get(&object) {
            return Ok(frame);
        }
        let fields = self.pickle.dict(object, "a frame")?;
        let [file, function] =
            ["filename", "name"].map(|key| shortened(fields.text(key).unwrap_or_default()));
        let line = fields.number("line").and_then(|line| line.try_into().ok()).unwrap_or(0);
        let frame = *self.frame_of_text.entry((file, line, function)).or_insert_with(|| {
            self.frames.push(Frame::new(file, line, function));
            self.frames.len() - 1
        });
        self.frame_of_object.insert(object, frame);
        Ok(frame)
    }

    fn interpret(&mut self, positions: &[usize]) -> Result<Stack> {
        let frames = || positions.iter().map(|&position| &self.frames[position]);
        // A checkpoint runs forward code inside backward, so the innermost frame decides.
        let role = frames().find_map(|frame| frame.role);
        let phase = match role {
            _ if frames().any(|frame| frame.function == "zero_grad") => None,
            Some(Role::Activation) => Some(Phase::Forward),
            Some(Role::Gradient) => Some(Phase::Backward),
            Some(Role::Optimizer) => Some(Phase::Update),
            _ => None,
        };
        // The operator that the innermost Python frame called, or the node that the engine ran.
        let operator = (frames().take_while(|frame| frame.author == Author::Native))
            .filter_map(|frame| frame.operator)
            .last();

        let python: Vec<&Frame> = frames().rev().filter(|f| f.author != Author::Native).collect();
        let nearest = python.iter().map(|frame| frame.author).min();
        let own = python.iter().rposition(|frame| Some(frame.author) == nearest);
        let mut scopes: Vec<String> = (python.iter())
            .filter(|frame| frame.author != Author::Torch && frame.function != "<module>")
            .map(|frame| frame.scope())
            .collect();
        scopes.dedup();

        let mut chain: Vec<Site> = python[..own.map_or(0, |own| own + 1)]
            .iter()
            .filter(|frame| frame.author != Author::Torch || nearest == Some(Author::Torch))
            .map(|frame| Site {
                file: frame.file.to_owned(),
                line: frame.line,
                function: Some(frame.function.to_owned()),
                ..Site::default()
            })
            .collect();
        match chain.last_mut() {
            Some(own) => own.scope = shortened(&scopes.join("/")).to_owned(),
            None if phase == Some(Phase::Backward) => chain.push(Site {
                file: AUTOGRAD.to_owned(),
                scope: "backward".to_owned(),
                function: operator.map(str::to_owned),
                ..Site::default()
            }),
            None => {}
        }
        let mut site = None;
        for link in chain {
            site = Some(intern(&mut self.sites, Site { caller: site, ..link }));
            if self.earlier_sites + self.sites.len() > MAX_SITES {
                return Err(too_large("different stack traces"));
            }
        }
        let operator = operator.zip(site).map(|(name, site)| {
            intern(&mut self.operators, Operator { name: name.to_owned(), site })
        });
        let calls_backward = own
            .and_then(|own| python.get(own + 1))
            .is_some_and(|called| called.author == Author::Torch && called.function == "backward");
        Ok(Stack { site, operator, role, phase, has_line: own.is_some(), calls_backward })
    }

    pub fn add_to(self, trace: &mut Trace) {
        trace.sites = table(self.sites);
        trace.operators = table(self.operators);
        trace.kernels = (trace.operators.iter().enumerate())
            .map(|(at, operator)| Kernel { name: operator.name.clone(), operators: vec![at] })
            .collect();
    }
}

fn intern<T: Eq + std::hash::Hash>(positions: &mut FxHashMap<T, usize>, row: T) -> usize {
    let next = positions.len();
    *positions.entry(row).or_insert(next)
}

fn table<T>(positions: FxHashMap<T, usize>) -> Vec<T> {
    let mut rows = Vec::from_iter(positions);
    rows.sort_unstable_by_key(|&(_, position)| position);
    rows.into_iter().map(|(row, _)| row).collect()
}
