//! Turns a kernel into a validated, compiled pipeline.

use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::gpu::Gpu;
use crate::device::gpu::custom::custom_wgsl;
use crate::device::gpu::{Dialect, source};
use crate::graph::Custom;
use crate::graph::kernel::Kernel;
use crate::{Error, ErrorKind, Result};

/// As in `common.wgsl`.
pub(super) const ARGUMENTS_BINDING: u32 = 100;

pub(super) const WGSL: Dialect = Dialect {
    by_quads: false,
    declare: "let",
    binding: "@group(0) @binding(#) var<storage, read_write> memory#: array<u32>;",
    narrow_result: include_str!("../../../shaders/narrow_result.wgsl"),
    library: [
        include_str!("../../../shaders/math.wgsl"),
        include_str!("../../../shaders/narrow.wgsl"),
    ],
    common: include_str!("../../../shaders/common.wgsl"),
    element: include_str!("../../../shaders/element.wgsl"),
    map: include_str!("../../../shaders/map.wgsl"),
    reduce: include_str!("../../../shaders/reduce.wgsl"),
    scatter: include_str!("../../../shaders/scatter.wgsl"),
    matmul: include_str!("../../../shaders/matmul.wgsl"),
    custom: custom_wgsl,
};

pub(super) struct Pipeline {
    pub kernel: Kernel,
    pub layout: wgpu::BindGroupLayout,
    pub compiled: wgpu::ComputePipeline,
}

impl Pipeline {
    pub async fn new(gpu: &Gpu, kernel: &Kernel) -> Result<Self> {
        let source = source(kernel, &WGSL);
        validate(&source, "wgsl").map_err(|report| {
            Error::new(ErrorKind::Internal, format!("a generated shader is invalid:\n{report}"))
        })?;
        let entry = |binding, ty| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        };
        let entries: Vec<wgpu::BindGroupLayoutEntry> = (0..kernel.bindings() as u32)
            .map(|binding| entry(binding, wgpu::BufferBindingType::Storage { read_only: false }))
            .chain([entry(ARGUMENTS_BINDING, wgpu::BufferBindingType::Uniform)])
            .collect();
        let device = &gpu.device;
        gpu.checked(|| {
            let module = device.create_shader_module(wgpu::ShaderModuleDescriptor {
                label: None,
                source: wgpu::ShaderSource::Wgsl(source.into()),
            });
            let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label: None,
                entries: &entries,
            });
            let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label: None,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: 0,
            });
            let compiled = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: Some(&pipeline_layout),
                module: &module,
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            });
            Self { kernel: kernel.clone(), layout, compiled }
        })
        .await
    }
}

/// Checks a shader against core WebGPU, whatever more this adapter would allow.
fn validate(source: &str, name: &str) -> Result<naga::Module, String> {
    let module = naga::front::wgsl::parse_str(source)
        .map_err(|e| e.emit_to_string_with_path(source, name))?;
    let mut validator = Validator::new(ValidationFlags::all(), Capabilities::empty());
    validator.validate(&module).map_err(|e| e.emit_to_string_with_path(source, name))?;
    Ok(module)
}

/// Checks a custom operator's WGSL, and that it reaches memory only through its accessors.
pub(crate) fn check_custom_wgsl(definition: &Custom) -> Result<(), String> {
    let Some(own) = &definition.wgsl else { return Ok(()) };
    let bindings: Vec<usize> = (0..definition.ports().count()).collect();
    let module =
        validate(&custom_wgsl(definition, &bindings), &format!("{}.wgsl", definition.name))?;
    let bound = module.global_variables.iter().filter(|(_, global)| global.binding.is_some());
    if own.contains("tightrope_")
        || bound.count() > bindings.len() + 1
        || module.entry_points.len() > 1
    {
        return Err(
            "it may have no binding, no entry point and no name with `tightrope_` of its own"
                .into(),
        );
    }
    Ok(())
}
