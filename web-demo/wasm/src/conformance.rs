//! The conformance suite on the browser's WebGPU. The code that judges a case is that of the native test.

#[path = "../../../tests/conformance/case.rs"]
mod case;
#[path = "../../../tests/support/compare.rs"]
mod compare;
#[path = "../../../tests/conformance/operators.rs"]
mod operators;

use case::Case;
use tightrope::{Device, DeviceKind, Limits, Offload};
use wasm_bindgen::prelude::*;

use crate::Failure;

#[wasm_bindgen]
pub struct Conformance(Device);

#[wasm_bindgen]
impl Conformance {
    /// A shrunken device has tiny limits, and fills freed memory with NaN.
    pub async fn open(shrunken: bool) -> Result<Conformance, Failure> {
        let limits = if shrunken { Limits::tiny() } else { Limits::default() };
        let builder = Device::builder().kind(DeviceKind::Wgpu).offload(Offload::None);
        Ok(Self(builder.limits(limits).scrub_freed_memory(shrunken).open_async().await?))
    }

    /// What is wrong with the results of one case, if anything.
    pub async fn check(&self, case: String) -> Result<Option<String>, Failure> {
        Ok(serde_json::from_str::<Case>(&case)?.check(&self.0).await.err())
    }
}
