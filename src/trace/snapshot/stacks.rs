//! What a stack trace says of an allocation: the user's own line, the operator, and the likely role.

use rustc_hash::FxHashMap;

use super::pickle::{Id, Pickle};
use super::too_large;
use crate::Result;
use crate::trace::{Kernel, Operator, Phase, Role, Site, Trace};

/// Far more than any program has, and few enough to hold.
const MAX_SITES: usize = 1 << 18;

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

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Author {
    User,
    Library,
    Torch,
    /// C or C++.
    Native,
}

struct Frame<'a> {
    file: &'a str,
    line: u32,
    function: &'a str,
    author: Author,
    role: Option<Role>,
    /// The ATen operator or the backward node that it is.
    operator: Option<&'a str>,
}

impl<'a> Frame<'a> {
    fn new(file: &'a str, line: u32, function: &'a str) -> Self {
        // With the slash, a folder's name matches whole, even at the start of a relative path.
        let path = format!("/{}", file.replace('\\', "/"));
        let operator = operator(function);
        Self { file, line, function, author: author(&path), role: role(&path, function), operator }
    }

    fn scope(&self) -> String {
        let name = self.file.rsplit(['/', '\\']).next().unwrap_or_default();
        format!("{}.{}", name.trim_end_matches(".py"), self.function)
    }
}

fn operator(function: &str) -> Option<&str> {
    let name_after = |prefix| Some(function.strip_prefix(prefix)?.split_once("::")?.0);
    if let Some(name) = name_after("at::_ops::") {
        // Without its overload: `add_Tensor` is `add`, and `sum_dim_IntList` is `sum`.
        let name = name.split_once(char::is_uppercase).map_or(name, |(name, _)| name);
        return Some(name.trim_end_matches('_').trim_end_matches("_dim"));
    }
    let accumulates = name_after("torch::autograd::").filter(|&name| name == "AccumulateGrad");
    name_after("torch::autograd::generated::").filter(|&name| name != "details").or(accumulates)
}

fn author(path: &str) -> Author {
    const TORCH: &[&str] = &[
        "-packages/torch/",
        "/torch/_",
        "/torch/autograd/",
        "/torch/nn/",
        "/torch/optim/",
        "/torch/utils/",
    ];
    const LIBRARY: &[&str] = &["-packages/", "/lib/python", "/Lib/", "<frozen "];
    let has_any = |parts: &[&str]| parts.iter().any(|part| path.contains(part));
    match () {
        () if !path.ends_with(".py") && !path.starts_with("/<") || path == "/<invalid>" => {
            Author::Native
        }
        () if has_any(TORCH) => Author::Torch,
        () if has_any(LIBRARY) => Author::Library,
        () => Author::User,
    }
}

/// What memory that is allocated under this frame is for.
fn role(path: &str, function: &str) -> Option<Role> {
    let in_module = path.contains("/torch/nn/modules/");
    Some(match function {
        _ if function.starts_with("torch::autograd::Engine::") => Role::Gradient,
        _ if function.starts_with("at::cuda::") && function.contains("Blas") => Role::Scratch,
        "backward" | "_engine_run_backward" | "zero_grad" => Role::Gradient,
        _ if path.contains("/torch/optim/") => Role::Optimizer,
        _ if path.contains("/torch/utils/data/") => Role::Input,
        "_apply" | "__init__" | "_load_from_state_dict" if in_module => Role::Weight,
        "from_pretrained" => Role::Weight,
        "forward" | "_call_impl" => Role::Activation,
        _ => return None,
    })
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
    operators: FxHashMap<Operator, usize>,
}

impl<'p, 'a> Stacks<'p, 'a> {
    pub fn new(pickle: &'p Pickle<'a>) -> Self {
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
            if self.sites.len() > MAX_SITES {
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
