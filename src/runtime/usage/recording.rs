//! Records the steps that a device runs.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex};

use crate::lock;
use crate::runtime::Device;
use crate::runtime::explain::{Account, Measurement, Tracer};
use crate::runtime::storage::value::{push_weak, upgrade_all};
use crate::trace::{Source, Trace};

/// Tens of megabytes, in memory or as JSON.
const DEFAULT_LIMIT: usize = 200_000;

/// A recording of a device's steps that is under way. See [`Device::record`].
///
/// ```
/// use tightrope::{Device, Tensor};
///
/// let device = Device::cpu();
/// let recording = device.record().limit(10_000);
/// let x = Tensor::randn(&device, [8]).eval()?.exp().eval()?;
/// assert_eq!(recording.finish().steps.len(), 2);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[must_use = "a recording ends when it is dropped"]
pub struct Recording {
    device: Device,
    log: Arc<Mutex<Log>>,
}

pub(in crate::runtime) struct Log {
    steps: VecDeque<Arc<(Account, Measurement)>>,
    weight: usize,
    limit: usize,
    omitted_events: u64,
}

impl Log {
    fn push(&mut self, step: Arc<(Account, Measurement)>) {
        self.weight += step.0.weight();
        self.steps.push_back(step);
        while self.weight > self.limit && self.steps.len() > 1 {
            let oldest = self.steps.pop_front().expect("there are two steps");
            self.weight -= oldest.0.weight();
            self.omitted_events += oldest.0.events() as u64;
        }
    }
}

impl Recording {
    /// Bounds the events, operators and values that are kept, together. The oldest steps make way,
    /// and the newest is always whole. The default is 200,000.
    pub fn limit(self, entries: usize) -> Self {
        lock(&self.log).limit = entries;
        self
    }

    /// Ends the recording.
    pub fn finish(self) -> Trace {
        let log = lock(&self.log);
        let mut tracer = Tracer::new(Source::Run, &self.device.to_string(), self.device.budget());
        for step in &log.steps {
            tracer.add_step(&step.0, Some(&step.1));
        }
        Trace { omitted_events: log.omitted_events, ..tracer.trace }
    }
}

impl Device {
    /// Starts to record each step that succeeds, with the time of each kernel on the CPU and on
    /// CUDA. A recording keeps no tensor alive, and changes no plan.
    ///
    /// ```
    /// use tightrope::{Device, Tensor};
    ///
    /// let device = Device::cpu();
    /// let recording = device.record();
    /// Tensor::randn(&device, [8, 8]).softmax(1).to_vec::<f32>()?;
    /// let trace = recording.finish();
    /// assert_eq!(trace.steps[0].measured_bytes, Some(trace.steps[0].planned_bytes));
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    pub fn record(&self) -> Recording {
        let log =
            Log { steps: VecDeque::new(), weight: 0, limit: DEFAULT_LIMIT, omitted_events: 0 };
        let log = Arc::new(Mutex::new(log));
        push_weak(&self.shared.recordings, &log);
        Recording { device: self.clone(), log }
    }

    pub(in crate::runtime) fn is_recording(&self) -> bool {
        lock(&self.shared.recordings).iter().any(|log| log.strong_count() > 0)
    }

    pub(in crate::runtime) fn add_to_recordings(&self, account: Account, measurement: Measurement) {
        let step = Arc::new((account, measurement));
        upgrade_all(&self.shared.recordings).iter().for_each(|log| lock(log).push(step.clone()));
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Recording({} steps on {})", lock(&self.log).steps.len(), self.device)
    }
}
