//! Gets one file of a model from the Hugging Face cache or into it, and says what to do if that fails.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::time::Instant;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFResult};
use tightrope::{Error, ErrorKind, Result};

use crate::output::Output;
use crate::patience::Patience;
use crate::progress::Progress;

const NEWEST: &str = "main";

const USE_A_FOLDER: &str = "or give --model a folder";

/// A model on Hugging Face.
#[derive(Clone)]
pub struct Repository {
    pub owner: String,
    pub name: String,
}

enum News {
    Size(u64),
    Received(u64),
    /// The file comes by Xet.
    InBlocks,
    End(HFResult<PathBuf>),
}

struct Listener(Sender<News>);

impl ProgressHandler for Listener {
    fn on_progress(&self, event: &ProgressEvent) {
        _ = self.0.send(match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                News::Size(*total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                News::Received(files.iter().map(|file| file.bytes_completed).sum())
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { .. }) => News::InBlocks,
            _ => return,
        });
    }
}

impl Repository {
    pub fn cached(&self, file: &str) -> HFResult<PathBuf> {
        let repository = HFClientSync::new()?.model(&self.owner, &self.name);
        repository.download_file().filename(file).local_files_only(true).send()
    }

    /// The commit that a cached file is from.
    pub fn commit_of(&self, file: &str) -> Option<String> {
        Some(self.cached(file).ok()?.parent()?.file_name()?.to_str()?.to_owned())
    }

    /// `None` if the model has no such file. `commit` is that of its cached weights: a file from a
    /// newer one would make the cache forget them, and change the model under a saved adapter.
    pub fn get(&self, file: &str, commit: Option<&str>, output: Output) -> Result<Option<PathBuf>> {
        // The cache comes first, so that a second run needs no network and gets the same weights.
        let outcome = match self.cached(file) {
            Ok(path) => Ok(Some(path)),
            // Until there are weights, what was missing may have been uploaded since.
            Err(HFError::EntryNotFound { .. }) if commit.is_some() || is_offline() => Ok(None),
            Err(_) if is_offline() => Err(format!(
                "it is not in the cache, and HF_HUB_OFFLINE is set; unset that, {USE_A_FOLDER}"
            )),
            Err(_) => self.download(file, commit, output),
        };
        outcome.map_err(|problem| {
            let message = format!("cannot get {file} of {self} from Hugging Face: {problem}");
            Error::new(ErrorKind::Io, message)
        })
    }

    fn download(
        &self,
        file: &str,
        commit: Option<&str>,
        output: Output,
    ) -> Result<Option<PathBuf>, String> {
        match self.watch(file, commit.unwrap_or(NEWEST), output)? {
            Ok(path) => Ok(Some(path)),
            // History can be rewritten, and a mirror may have only the newest commit.
            Err(error) if commit.is_some() && self.lacks_commit(file, &error) => {
                self.download(file, None, output)
            }
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(error) => Err(self.advice(&error)),
        }
    }

    fn lacks_commit(&self, file: &str, error: &HFError) -> bool {
        match error {
            // The cache notes a missing file only if the server knew the commit.
            HFError::EntryNotFound { .. } => {
                !matches!(self.cached(file), Err(HFError::EntryNotFound { .. }))
            }
            _ => matches!(error, HFError::Forbidden { .. } | HFError::Http { .. }),
        }
    }

    /// The client's answer, unless the download stalls or is of the wrong size. The client has no time
    /// limit of its own, so it runs on a thread that can be left behind.
    fn watch(
        &self,
        file: &str,
        revision: &str,
        output: Output,
    ) -> Result<HFResult<PathBuf>, String> {
        let (sender, news) = mpsc::channel();
        let (Self { owner, name }, [filename, revision]) =
            (self.clone(), [file, revision].map(str::to_owned));
        std::thread::spawn(move || {
            let outcome = HFClientSync::new().and_then(|client| {
                let (repository, listener) = (client.model(owner, name), Listener(sender.clone()));
                let request = repository.download_file().filename(filename).revision(revision);
                request.progress(listener).send()
            });
            _ = sender.send(News::End(outcome));
        });

        let (activity, mut patience) =
            (format!("downloading {file} of {self}"), Patience::from_environment());
        let (mut progress, mut size) = (Progress::new(activity.clone(), None, output), 0);
        loop {
            match news.recv_timeout(patience.left(Instant::now())) {
                Ok(News::Size(bytes)) => {
                    patience.renew(Instant::now());
                    (progress, size) =
                        (Progress::new(activity.clone(), Some(bytes), output), bytes);
                    if file.ends_with(".safetensors") {
                        output.note(&activity);
                    }
                }
                Ok(News::InBlocks) => patience.expect_blocks(),
                Ok(News::Received(bytes)) => {
                    patience.count(bytes, Instant::now());
                    progress.reach(bytes);
                }
                Ok(News::End(Ok(path))) => return check_size(&path, size).map(|()| Ok(path)),
                Ok(News::End(failure)) => return Ok(failure),
                Err(_) => {
                    return Err(format!(
                        "it made no progress for {} s; check the connection, raise \
                         HF_HUB_DOWNLOAD_TIMEOUT, {USE_A_FOLDER}",
                        patience.limit().as_secs()
                    ));
                }
            }
        }
    }

    fn advice(&self, error: &HFError) -> String {
        match error {
            HFError::AuthRequired { .. } | HFError::RepoNotFound { .. } => format!(
                "there is no folder {self} here, and no such public model there; check the name, \
                 or set HF_TOKEN to a token that may read it"
            ),
            HFError::Forbidden { .. } => "access is denied; accept the terms on the model's page, \
                 and set HF_TOKEN to a token of that account"
                .to_owned(),
            HFError::RateLimited { .. } => {
                "there were too many requests; try again later, or set HF_TOKEN".to_owned()
            }
            HFError::Http { context } => {
                format!("the server answered {}; try again later, {USE_A_FOLDER}", context.status)
            }
            HFError::Io(error) => format!(
                "cannot write to {}: {error}; make room there, or set HF_HUB_CACHE to another folder",
                hf_hub::resolve_cache_dir().display()
            ),
            HFError::CacheLockTimeout { .. } => {
                "another program is downloading it; try again when that is done".to_owned()
            }
            HFError::Url(_) | HFError::MalformedResponse { .. } => {
                format!("{error}; check HF_ENDPOINT and any proxy, {USE_A_FOLDER}")
            }
            _ => format!(
                "{}; check the connection and try again, {USE_A_FOLDER}",
                with_root_cause(error)
            ),
        }
    }
}

impl std::fmt::Display for Repository {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)
    }
}

/// The client caches whatever answers its request, even a page of error, and would serve that for ever.
fn check_size(path: &Path, announced: u64) -> Result<(), String> {
    match path.metadata().map(|about| about.len()) {
        Ok(received) if announced > 0 && received != announced => {
            _ = path.canonicalize().and_then(std::fs::remove_file);
            _ = std::fs::remove_file(path);
            Err(format!("{received} bytes came instead of {announced}; try again, {USE_A_FOLDER}"))
        }
        _ => Ok(()),
    }
}

/// The outer error says only that a request failed, and the innermost why.
fn with_root_cause(error: &dyn std::error::Error) -> String {
    match std::iter::successors(error.source(), |cause| cause.source()).last() {
        Some(cause) => format!("{error}: {cause}"),
        None => error.to_string(),
    }
}

fn is_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}
