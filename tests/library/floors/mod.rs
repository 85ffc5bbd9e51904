//! Models that are no transformers fit near their floors, with little more work and the same values.

mod models;

use models::*;
use tightrope::{Bytes, Device, DeviceBuilder, DeviceKind, Offload, Plan, Result, Step, Tensor};

use crate::support::*;

type Model<'a> = &'a dyn Fn(&mut Lab) -> Tensor;

fn plan(model: Model, bytes: u64) -> Result<Plan> {
    let device = with_budget(DeviceKind::Cpu, bytes);
    device.plan(&Lab::results(&device, model))
}

/// `most_work` is a factor on the operations without a budget.
#[track_caller]
fn assert_fits(model: Model, mib: u64, most_work: f64) {
    let [ample, tight] = [1 << 40, mib << 20].map(|bytes| plan(model, bytes).unwrap().flops());
    let work = tight as f64 / ample as f64;
    assert!(work <= most_work, "it takes {work} times the work");
}

#[test]
fn images_that_meet_only_in_the_loss_go_one_at_a_time() {
    assert_fits(&|lab| unet(lab, [4, 512], &[32, 64, 128, 256, 512]), 300, 1.6);
    // The budget follows one image, whatever the batch.
    assert_fits(&|lab| unet(lab, [7, 256], &[32, 64, 128]), 100, 1.45);
}

#[test]
fn a_batch_is_found_on_any_axis() {
    assert_fits(&|lab| length_first(lab, [256, 128], 512, 12), 48, 1.05);
}

/// The floor is the two images, 24 MiB, and for each of ten layers two rows for each later one:
/// about 120 rows of 192 KiB. One activation is 192 MiB.
#[test]
fn one_image_goes_a_few_rows_at_a_time() {
    assert_fits(&|lab| denoiser(lab, [1024, 1024], 48, 4), 64, 1.05);
    // No sum divides these sides evenly.
    assert_fits(&|lab| denoiser(lab, [1021, 1021], 48, 4), 64, 1.05);
}

/// The logits are 64 MiB.
#[test]
fn labels_and_reflected_edges_leave_the_rows_apart() {
    assert_fits(&|lab| segmenter(lab, [512, 512], 48, 64), 12, 1.05);
}

#[test]
fn slices_of_one_product_leave_the_batch_apart() {
    assert_fits(&|lab| packed_attention(lab, [64, 256], 3), 12, 1.02);
}

#[test]
fn a_gpu_takes_a_volume_in_slabs_too() {
    let device = Device::builder().card("h100".parse().unwrap()).offload(Offload::None);
    let device = device.budget(Bytes::mib(32)).open().unwrap();
    device.plan(&Lab::results(&device, &|lab| volume(lab, [256, 64], &[16, 32]))).unwrap();
}

/// One activation is 64 MiB.
#[test]
fn one_volume_goes_through_pools_and_upsampling_in_slabs() {
    assert_fits(&|lab| volume(lab, [256, 64], &[16, 32]), 32, 1.15);
}

/// The floor is the weights and their gradients, 4 MiB, and 2 MiB for the samples of one ray.
#[test]
fn rays_go_a_few_at_a_time() {
    assert_fits(&|lab| radiance_field(lab, [1024, 128], 256, 8), 14, 1.02);
}

/// The floor is the weights and their gradients, 34 MiB, and both embeddings with theirs, 8 MiB.
#[test]
fn a_contrastive_batch_costs_one_more_forward_pass() {
    assert_fits(&|lab| two_towers(lab, [2048, 64], 256, 4), 64, 1.6);
}

/// A tensor of the nodes is 49 MiB, and one of the edges 977.
#[test]
fn no_tensor_of_the_edges_is_ever_whole() {
    assert_fits(&|lab| message_passing(lab, [100_000, 2_000_000], 128, 4), 704, 2.0);
}

#[test]
fn a_loss_over_what_does_not_fit_computes_it_twice() {
    assert_fits(&|lab| transducer(lab, [128, 32], 64, 1024), 8, 1.4);
    assert_fits(&|lab| upsampled_loss(lab, 48, 150), 16, 1.25);
}

#[test]
fn a_refusal_suggests_little_more_than_the_least() {
    let models: [Model; 3] = [
        &|lab| gradient_penalty(lab, [16, 64], &[32, 64, 128]),
        &|lab| batch_normed(lab, [4, 32], &[8, 16]),
        &|lab| message_passing(lab, [500, 10_000], 32, 2),
    ];
    for model in models {
        let suggested = plan(model, 0).unwrap_err().fits_in_bytes().unwrap();
        assert!(plan(model, suggested).is_ok());
        assert!([5, 8].iter().all(|tenths| plan(model, suggested / 10 * tenths).is_err()));
    }
}

#[test]
fn a_refusal_says_what_sets_the_floor_and_what_couples_the_batch() {
    let refusal = |model: Model| plan(model, 0).unwrap_err().to_string();
    let coupled = refusal(&|lab| batch_normed(lab, [4, 32], &[8, 16]));
    for part in ["what sets the floor:", "of intermediates", "as BatchNorm does", "such as sum at"]
    {
        assert!(coupled.contains(part), "{coupled}");
    }
    assert!(!refusal(&|lab| gradient_penalty(lab, [4, 16], &[8, 16])).contains("BatchNorm"));
}

fn assert_runs(builder: DeviceBuilder, model: Model, want: &[Vec<f32>]) {
    let device = builder.open().unwrap();
    let step = Lab::results(&device, model).iter().fold(Step::new(&device), Step::output);
    let (planned, got) = (step.plan().unwrap().peak_bytes(), step.run().unwrap());
    assert_eq!(device.memory().peak_bytes, planned);
    for (got, want) in got.iter().zip(want) {
        assert_eq!(mismatch(&values(got), want, 2e-4, 2e-5), None, "on {device}");
    }
}

/// Each budget is under a third of what the step takes without one, but for BatchNorm's.
#[test]
fn small_models_give_the_plain_values_at_the_planned_peak() {
    let models: [(Model, u64); 10] = [
        (&|lab| unet(lab, [5, 16], &[8, 16]), 220),
        (&|lab| batch_normed(lab, [3, 16], &[8, 16]), 260),
        (&|lab| volume(lab, [96, 6], &[4, 8]), 280),
        (&|lab| denoiser(lab, [131, 19], 8, 2), 220),
        (&|lab| segmenter(lab, [101, 19], 8, 24), 160),
        (&|lab| length_first(lab, [40, 12], 32, 6), 160),
        (&|lab| message_passing(lab, [50, 1500], 16, 2), 120),
        (&|lab| transducer(lab, [24, 4], 8, 256), 80),
        (&|lab| upsampled_loss(lab, 6, 40), 100),
        (&|lab| gradient_penalty(lab, [12, 16], &[8, 16]), 150),
    ];
    let plain: Device = on(DeviceKind::Cpu).optimize(false).open().unwrap();
    for (number, (model, kib)) in models.into_iter().enumerate() {
        println!("model {number}");
        let want = Vec::from_iter(Lab::results(&plain, model).iter().map(values));
        for &kind in kinds() {
            assert_runs(with_room(kind, Offload::None, kib << 10), model, &want);
        }
        assert_runs(with_room(DeviceKind::Cpu, Offload::Host, kib << 9), model, &want);
    }
}
