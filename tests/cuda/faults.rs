//! Faults of a CUDA device, and proof that the simulated driver catches them.

use std::ffi::{CString, c_long};

use cudarc::driver::{result, sys};
use tightrope::optim::AdamW;
use tightrope::{DeviceKind, ErrorKind, Offload, Param, Tensor};

use crate::simulator;
use crate::support::*;

#[test]
fn a_failure_after_the_first_update_poisons_and_a_lost_device_gives_errors() {
    let Some(simulator) = simulator() else { return };
    let device = on(DeviceKind::Cuda).open().unwrap();
    // A recorded step waits for its kernels, so it hears of their faults itself.
    let _recording = device.record();
    let w = Param::new(Tensor::ones(&device, [4]));
    let mut optimizer = AdamW::new(&w);
    let earlier = optimizer.step(|| w.tensor().square().sum(0)).unwrap();
    let launches = optimizer.plan(|| w.tensor().square().sum(0)).unwrap().launches();
    // SAFETY: that is the signature in `driver.cpp`, and this thread's context is the device's.
    unsafe {
        simulator.driver.get::<extern "C" fn(c_long)>(b"simulated_fail_after").unwrap()(
            launches as c_long - 1,
        )
    };

    assert_eq!(
        optimizer.step(|| w.tensor().square().sum(0)).unwrap_err().kind(),
        ErrorKind::Device
    );
    assert_eq!(w.tensor().to_vec::<f32>().unwrap_err().kind(), ErrorKind::Poisoned);
    assert_eq!(earlier.item::<f32>().unwrap_err().kind(), ErrorKind::Device);
    w.set(floats(&device, &[2.0; 4], [4]));
    assert_eq!(values(&w.tensor()), [2.0; 4]);
}

#[test]
fn a_fault_that_a_step_did_not_wait_for_fails_every_later_read_and_step() {
    let Some(simulator) = simulator() else { return };
    let device = on(DeviceKind::Cuda).open().unwrap();
    let w = Param::new(floats(&device, &[1.0; 4], [4]));
    let mut optimizer = AdamW::new(&w);
    let mut step = || optimizer.step(|| w.tensor().square().sum(0));
    drop(values(&step().unwrap()));
    // SAFETY: that is the signature in `driver.cpp`, and this thread's context is the device's.
    unsafe { simulator.driver.get::<extern "C" fn(c_long)>(b"simulated_fail_after").unwrap()(0) };
    let loss = step().unwrap();
    let errors = [loss.item::<f32>().err(), w.tensor().to_vec::<f32>().err(), step().err()];
    assert_eq!(errors.map(|error| error.map(|error| error.kind())), [Some(ErrorKind::Device); 3]);
}

#[test]
fn a_driver_without_memory_to_load_or_launch_a_kernel_gets_a_smaller_plan() {
    let Some(simulator) = simulator() else { return };
    for hook in ["simulated_refuse_loads", "simulated_refuse_launches"] {
        let device = on(DeviceKind::Cuda).offload(Offload::Host).open().unwrap();
        let _unused = floats(&device, &[0.0; 4096], [4096]).eval().unwrap();
        let x = floats(&device, &[1.0; 4], [4]);
        // SAFETY: that is the signature in `driver.cpp`, and this thread's context is the device's.
        let refuse =
            unsafe { simulator.driver.get::<extern "C" fn(c_long)>(hook.as_bytes()).unwrap() };

        refuse(c_long::MAX);
        assert_eq!((&x + 1.0).eval().unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(device.memory().budget_bytes, device.memory().initial_budget_bytes);

        let _resident = floats(&device, &[0.0; 4096], [4096]).eval().unwrap();
        refuse(1);
        assert_eq!(values(&(&x + 1.0)), [2.0; 4]);
        let memory = device.memory();
        assert!(memory.budget_bytes < 4 * 4096, "{memory}");
    }
}

/// Runs a kernel's body on 64 threads and 64 words of memory.
fn run_kernel(body: &str) -> Result<(), sys::CUresult> {
    use cudarc::nvrtc::{result as nvrtc, sys::nvrtcGetCUBIN};
    let source =
        CString::new(format!("extern \"C\" __global__ void run(unsigned* words) {{ {body} }}"))
            .unwrap();
    let program = nvrtc::create_program(&source, None).unwrap();
    let mut image = [0; 4096];
    // SAFETY: only the simulated driver is loaded, and it survives any access near its memory.
    unsafe {
        nvrtc::compile_program(program, &["--gpu-architecture=sm_90"]).unwrap();
        nvrtcGetCUBIN(program, image.as_mut_ptr()).result().unwrap();
        result::ctx::set_current(result::primary_ctx::retain(0).unwrap()).unwrap();
        let module = result::module::load_data(image.as_ptr().cast()).unwrap();
        let function = result::module::get_function(module, c"run".into()).unwrap();
        let mut words = result::malloc_sync(256).unwrap();
        let parameters = &mut [(&raw mut words).cast()];
        result::launch_kernel(
            function,
            (1, 1, 1),
            (64, 1, 1),
            0,
            result::stream::null(),
            parameters,
        )
        .unwrap();
    }
    result::ctx::synchronize().map_err(|error| error.0)
}

#[test]
fn the_simulator_catches_stray_accesses_and_divergent_barriers() {
    use sys::CUresult::{CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_LAUNCH_FAILED};
    if simulator().is_some() {
        assert_eq!(run_kernel("words[threadIdx.x] = 1; __syncthreads();"), Ok(()));
        assert_eq!(run_kernel("words[threadIdx.x + 1] = 1;"), Err(CUDA_ERROR_ILLEGAL_ADDRESS));
        assert_eq!(
            run_kernel("words[0] = words[(int) threadIdx.x - 1];"),
            Err(CUDA_ERROR_ILLEGAL_ADDRESS)
        );
        assert_eq!(
            run_kernel("if (threadIdx.x < 5) __syncthreads();"),
            Err(CUDA_ERROR_LAUNCH_FAILED)
        );
    }
}

#[test]
fn a_missing_wait_between_streams_gives_a_wrong_result() {
    let Some(simulator) = simulator() else { return };
    let is_right = |ignored_waits: u32| {
        let device = offloading(DeviceKind::Cuda, Offload::Host, 64 << 10);
        // SAFETY: that is the signature in `driver.cpp`, and this thread's context is the device's.
        unsafe {
            simulator.driver.get::<extern "C" fn(u32)>(b"simulated_ignore_waits").unwrap()(
                ignored_waits,
            )
        };
        let x = Tensor::from_fn(&device, [1 << 15], |at| at as f32);
        (1..5).all(|n| values(&(&x + n)).iter().zip(n..).all(|(got, want)| *got == want as f32))
    };
    assert_eq!([0, 1, 2].map(is_right), [true, false, false]);
}
