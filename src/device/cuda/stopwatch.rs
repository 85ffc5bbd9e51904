//! Times launches with events, without making the host wait between them.

use std::sync::Arc;

use cudarc::driver::{result, sys};

use super::driver::Context;
use crate::Result;

pub(super) struct Stopwatch {
    context: Arc<Context>,
    /// Made on demand. Those in use come in pairs, one before a launch and one after it.
    events: Vec<sys::CUevent>,
    used: usize,
}

// SAFETY: the driver API is thread-safe, and each call first makes the context current.
unsafe impl Send for Stopwatch {}

impl Stopwatch {
    pub fn new(context: &Arc<Context>) -> Self {
        Self { context: context.clone(), events: Vec::new(), used: 0 }
    }

    pub fn is_running(&self) -> bool {
        self.used > 0
    }

    /// Marks the start or the end of a launch.
    pub fn click(&mut self) -> Result<()> {
        if self.used == self.events.len() {
            let create = || result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT);
            self.events.push(self.context.call("create an event", create)?);
        }
        let event = self.events[self.used];
        self.used += 1;
        // SAFETY: the event lives as long as `self`.
        self.context.call("record an event", || unsafe {
            result::event::record(event, result::stream::null())
        })
    }

    /// The nanoseconds between each pair of clicks, all of which the device must have passed.
    pub fn take(&mut self) -> Result<Vec<u64>> {
        let pairs = self.events[..std::mem::take(&mut self.used)].as_chunks().0;
        if pairs.is_empty() {
            return Ok(Vec::new());
        }
        // cudarc would call a later version of this function, which drivers before 12.8 lack.
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;
        // SAFETY: the driver is loaded, and this is the function's documented signature.
        let Ok(elapsed) = (unsafe { sys::culib().get::<Elapsed>(b"cuEventElapsedTime\0") }) else {
            return Ok(Vec::new());
        };
        let nanoseconds = |&[start, end]: &[sys::CUevent; 2]| {
            let mut milliseconds = 0.0;
            // SAFETY: both events live as long as `self`.
            self.context.call("time a kernel", || unsafe {
                elapsed(&mut milliseconds, start, end).result()
            })?;
            Ok((f64::from(milliseconds) * 1e6) as u64)
        };
        pairs.iter().map(nanoseconds).collect()
    }
}

impl Drop for Stopwatch {
    fn drop(&mut self) {
        // SAFETY: each event is destroyed once. The driver defers that for one that is pending.
        _ = self.context.call("destroy its events", || unsafe {
            self.events.iter().try_for_each(|&event| result::event::destroy(event))
        });
    }
}
