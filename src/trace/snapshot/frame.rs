//! What one frame of a stack trace is: whose code, which operator, and for what role.

use crate::trace::Role;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Author {
    User,
    Library,
    Torch,
    /// C or C++.
    Native,
}

pub(super) struct Frame<'a> {
    pub file: &'a str,
    pub line: u32,
    pub function: &'a str,
    pub author: Author,
    pub role: Option<Role>,
    /// The ATen operator or the backward node that it is.
    pub operator: Option<&'a str>,
}

impl<'a> Frame<'a> {
    pub fn new(file: &'a str, line: u32, function: &'a str) -> Self {
        // With the slash, a folder's name matches whole, even at the start of a relative path.
        let path = format!("/{}", file.replace('\\', "/"));
        let (author, role) = (author(&path, line, function), role(&path, function));
        Self { file, line, function, author, role, operator: operator(function) }
    }

    pub fn scope(&self) -> String {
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

/// A script may have any name, so one without `.py` is told from native code by all else in its frame.
fn is_python(path: &str, line: u32, function: &str) -> bool {
    const NATIVE_EXTENSIONS: &[&str] = &[
        "c", "cc", "cpp", "cxx", "cu", "cuh", "h", "hh", "hpp", "inc", "inl", "tcc", "S", "rs",
        "so",
    ];
    if path.ends_with(".py") || path.starts_with("/<") {
        return path != "/<invalid>";
    }
    let name = path.rsplit('/').next().unwrap_or_default();
    // Without debugging information, a frame names a library or the interpreter itself.
    let is_binary = name.contains(".so.")
        || name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.') == "python";
    let is_native = matches!(name, "" | "??")
        || is_binary
        || path.contains("/include/")
        || name.rsplit_once('.').is_some_and(|(_, end)| NATIVE_EXTENSIONS.contains(&end));
    let bare = function.strip_prefix('<').and_then(|rest| rest.strip_suffix('>'));
    let is_identifier = bare.unwrap_or(function).chars().all(|c| c.is_alphanumeric() || c == '_');
    !is_native && line > 0 && is_identifier
}

fn author(path: &str, line: u32, function: &str) -> Author {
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
    // What pip writes to start a package's command, such as `torchrun`.
    let is_launcher = function == "<module>" && path.contains("/bin/") && !path.ends_with(".py");
    match () {
        () if !is_python(path, line, function) => Author::Native,
        () if has_any(TORCH) => Author::Torch,
        () if has_any(LIBRARY) || is_launcher => Author::Library,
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
