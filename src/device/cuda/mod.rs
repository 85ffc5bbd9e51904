//! NVIDIA GPUs, through the driver and NVRTC, both loaded at run time. The kernels are in
//! `kernels/`.

mod compiler;
mod copies;
mod driver;
mod stopwatch;

use std::sync::Arc;

use compiler::Compiler;
use copies::{Copies, Pinned};
use driver::{Context, Function, Memory};
use futures::FutureExt;
use stopwatch::Stopwatch;

use super::gpu::dispatches;
use super::{
    Backend, Batch, Buffer, Compiled, Description, DeviceKind, HostMemory, Ledger, Pending,
    Transfer, ready,
};
use crate::graph::kernel::Kernel;
use crate::graph::{Costs, Limits};
use crate::{Error, ErrorKind, Result};

/// Left free by the default budget, for the driver's own needs: code, stacks and page rounding.
const DRIVER_RESERVE_BYTES: u64 = 256 << 20;

pub(super) struct Cuda {
    description: Description,
    context: Arc<Context>,
    compiler: Compiler,
    copies: Copies,
    stopwatch: Stopwatch,
    ledger: Arc<Ledger>,
}

struct Code {
    kernel: Kernel,
    function: Function,
}

impl Cuda {
    pub fn open(cap: Limits, ledger: Arc<Ledger>) -> Result<Self> {
        let context = Context::open()?;
        let compiler = Compiler::new(context.architecture()?)?;
        // Found out now, a mismatch lets the default choice move on to another device.
        compiler.probe().and_then(|image| context.load(&image)).map_err(|error| {
            let message = format!("the driver cannot run what this NVRTC makes; install an NVRTC that is no newer than the driver ({error})");
            Error::new(ErrorKind::Unavailable, message)
        })?;
        // A card that drives a display has a watchdog, so no kernel may run for seconds.
        let limits = Limits { work: 1 << 38, iterations: 1 << 20, ..Limits::default() };
        let description = Description {
            kind: DeviceKind::Cuda,
            name: context.name()?,
            is_software: false,
            has_own_memory: true,
            limits: limits.min(cap),
            costs: Costs::GPU,
            free_bytes: context.free_bytes()?.saturating_sub(DRIVER_RESERVE_BYTES),
            staging_bytes: 0,
        };
        let (copies, stopwatch) = (Copies::new(&context), Stopwatch::new(&context));
        Ok(Self { description, copies, stopwatch, context, compiler, ledger })
    }

    fn launch_all(&mut self, batch: Batch) -> Result<()> {
        for launch in batch.launches {
            let Code { kernel, function } = batch.kernels[launch.kernel].code();
            let pointers: Vec<u64> = (launch.bindings.iter())
                .map(|region| batch.buffers[region.buffer].memory::<Memory>().at(region.offset))
                .collect();
            if batch.is_timed {
                self.stopwatch.click()?;
            }
            for dispatch in dispatches(kernel, launch, batch.arguments, &self.description.limits) {
                // The layout of `Operands` in `common.cu`.
                let operands: Vec<u8> =
                    [bytemuck::cast_slice(&pointers), bytemuck::cast_slice(&dispatch.arguments)]
                        .concat();
                // SAFETY: the operands are those that this kernel's source was written for, and the
                // verifier has shown that its accesses stay inside the bindings.
                unsafe { function.launch(dispatch.groups, &operands) }?;
            }
            if batch.is_timed {
                self.stopwatch.click()?;
            }
        }
        Ok(())
    }
}

impl Backend for Cuda {
    fn description(&self) -> &Description {
        &self.description
    }

    fn allocate(&mut self, bytes: u64) -> Pending<'_, Buffer> {
        let charge = self.ledger.charge(bytes);
        ready(charge.and_then(|charge| Ok(Buffer::new(self.context.allocate(bytes)?, charge))))
    }

    fn write<'a>(&'a mut self, to: &'a Buffer, offset: u64, bytes: &'a [u8]) -> Pending<'a, ()> {
        ready(to.memory::<Memory>().write(offset, bytes))
    }

    fn read<'a>(
        &'a mut self,
        from: &'a Buffer,
        offset: u64,
        bytes: &'a mut [u8],
    ) -> Pending<'a, ()> {
        ready(from.memory::<Memory>().read(offset, bytes))
    }

    fn compile<'a>(&'a mut self, kernel: &'a Kernel) -> Pending<'a, Compiled> {
        let function = self.compiler.compile(kernel).and_then(|image| self.context.load(&image));
        ready(function.map(|function| Compiled::new(Code { kernel: kernel.clone(), function })))
    }

    fn submit<'a>(&'a mut self, batch: Batch<'a>) -> Pending<'a, ()> {
        ready(self.launch_all(batch))
    }

    fn allocate_host(&self, bytes: u64) -> Result<HostMemory> {
        Ok(Box::new(Pinned::new(&self.context, bytes)?))
    }

    fn start_transfer(&mut self, ticket: usize, transfer: Transfer) -> Pending<'_, ()> {
        match transfer.extent.host_memory() {
            Some(pinned) => ready(self.copies.start(ticket, &transfer, pinned)),
            None => transfer.through_host(self).boxed(),
        }
    }

    fn finish_transfer(&mut self, ticket: usize) -> Pending<'_, ()> {
        ready(self.copies.finish(ticket))
    }

    fn wait(&mut self) -> Pending<'_, ()> {
        ready(self.copies.synchronize())
    }

    fn take_times(&mut self) -> Vec<u64> {
        // The step is done, and a fault that lasts will show in the next call.
        self.stopwatch.take().unwrap_or_default()
    }
}
