//! The CTC loss, where the conformance cases cannot go.

use tightrope::{Ctc, Device, ErrorKind, Reduction, Tensor};

use super::{assert_near_linear, results, run, wave, with_gradients};
use crate::support::*;

fn loss(log_probs: &Tensor, targets: &[i32], lengths: [i32; 2]) -> Tensor {
    let device = log_probs.device();
    let [frames, labels] = lengths.map(|length| Tensor::scalar(device, length));
    let targets = integers(device, targets, [targets.len()]);
    log_probs.ctc_loss(&targets, &frames, &labels, Ctc::new().reduction(Reduction::Sum))
}

/// The gradient and the loss.
fn ctc(log_probs: &Tensor, targets: &[i32], lengths: [i32; 2]) -> Vec<Tensor> {
    with_gradients(&loss(log_probs, targets, lengths), &[log_probs])
}

#[test]
fn ctc_has_finite_gradients_where_probabilities_are_zero() {
    let (never, half) = (f32::NEG_INFINITY, 0.5f32.ln());
    for device in devices() {
        // Only the path "1, blank" spells the label. The last frame is padding.
        let frames = [never, 0.0, never, half, never, half, f32::NAN, 0.0, 0.0];
        let log_probs = floats(&device, &frames, [3, 3]);
        let only_path = [0.0, -1.0, 0.0, -1.0, 0.0, 0.0, 0.0, 0.0, 0.0, -half];
        assert_close(&results(&ctc(&log_probs, &[1, -1], [2, 1])), &only_path, 1e-5);
        let impossible = results(&ctc(&log_probs, &[2, 1], [2, 2]));
        assert_eq!((&impossible[..9], impossible[9]), (&[0.0; 9][..], f32::INFINITY));
    }
}

#[test]
fn ctc_stays_exact_over_many_frames_and_checks_its_integers() {
    // Each path has a probability of 20⁻ⁿ, and n (n + 1) / 2 of them spell one label.
    let (device, n) = (Device::cpu(), 200.0f32);
    let log_probs = Tensor::from_fn(&device, [200, 20], |_| -20f32.ln());
    let got = results(&ctc(&log_probs, &[7], [200, 1]));
    assert_close(&got[4000..], &[n * 20f32.ln() - (n * (n + 1.0) / 2.0).ln()], 1e-5);
    let shares: Vec<f32> = got[..4000].chunks(20).map(|frame| frame[0] + frame[7]).collect();
    assert_close(&shares, &[-1.0; 200], 1e-4);

    let error = |targets: &[i32], lengths| {
        run(&ctc(&log_probs.slice(0, ..2), targets, lengths)).unwrap_err().kind()
    };
    assert_eq!(error(&[20], [2, 1]), ErrorKind::IndexOutOfRange);
    assert_eq!([error(&[7], [3, 1]), error(&[7], [2, 2])], [ErrorKind::ConditionFailed; 2]);
    assert_near_linear("ctc", |frames| ctc(&wave(&device, [frames, 20], 0.0), &[1; 16], [9, 3]));
}

#[test]
fn ctc_takes_empty_inputs_and_empty_targets() {
    let device = Device::cpu();
    let of = |frames: usize, targets: &[i32]| {
        let log_probs = Tensor::from_fn(&device, [frames, 2], |_| -1.0);
        values(&loss(&log_probs, targets, [frames as i32, targets.len() as i32]))[0]
    };
    assert_eq!([of(0, &[]), of(3, &[]), of(0, &[1])], [0.0, 3.0, f32::INFINITY]);
}
