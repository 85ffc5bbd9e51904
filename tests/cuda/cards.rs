//! A device that only plans for a card, against the backend that it stands in for.

use tightrope::{Device, DeviceBuilder, DeviceKind, Offload, Plan};

use crate::simulator;
use crate::support::tiny::Tiny;
use crate::support::*;

fn plan(builder: DeviceBuilder) -> Plan {
    let model = Tiny::new(&builder.offload(Offload::None).open().unwrap());
    // This many rows make a product deep enough to want cuBLASLt's workspace.
    model.optimizer().plan(|| model.loss(1024)).unwrap()
}

#[test]
fn a_card_is_planned_for_as_the_backend_would() {
    let Some(_) = simulator() else { return };
    let figures = |plan: Plan| (plan.peak_bytes(), plan.launches(), plan.flops());
    for cublas in [true, false] {
        let stand_in = Device::builder().card("rtx3070".parse().unwrap());
        let [planned, real] =
            [stand_in, on(DeviceKind::Cuda)].map(|builder| figures(plan(builder.cublas(cublas))));
        assert_eq!(planned, real, "with cuBLASLt: {cublas}");
    }
}

#[test]
fn the_estimate_for_an_unknown_card_says_so() {
    let Some(_) = simulator() else { return };
    assert_eq!(on(DeviceKind::Cuda).open().unwrap().card(), None);
    let summary = plan(on(DeviceKind::Cuda)).to_string();
    assert!(summary.contains("on a typical GPU; this one's speeds are not known"), "{summary}");
}
