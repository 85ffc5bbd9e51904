//! LSTMs and GRUs. The conformance cases compare their values with PyTorch's.

use tightrope::nn::{Gru, Lstm, Module, RecurrentConfig};
use tightrope::{DType, Device, DeviceKind, ErrorKind, Tensor, autocast};

use super::{plan, results, run, wave, with_gradients};
use crate::support::*;

#[test]
fn an_lstm_goes_on_from_its_state_and_plans_little_but_its_products() {
    let device = Device::cpu();
    let lstm = Lstm::new(&device, 3, 32, RecurrentConfig::new().num_layers(2));
    let params: Vec<Tensor> = lstm.params().iter().map(|param| param.tensor()).collect();
    let x = wave(&device, [4, 20, 3], 0.0);
    let (mut state, mut steps) = (lstm.forward(&x.narrow(1, 0, 0)).1, Vec::new());
    for step in x.split(1, 1) {
        let (y, next) = lstm.forward_with(&step, Some(state.each_ref()), None);
        steps.push(y);
        state = next;
    }
    let all = |y: Tensor| results(&with_gradients(&y.sin().sum(..), &Vec::from_iter(&params)));
    let expected = all(Tensor::cat(&steps, 1));
    assert_close(&all(lstm.forward(&x).0), &expected, 1e-4);
    assert_close(&all(autocast(DType::BF16, || lstm.forward(&x).0)), &expected, 0.05);

    let (lstm, x) =
        (Lstm::new(&device, 256, 256, RecurrentConfig::new()), wave(&device, [32, 128, 256], 0.0));
    let inputs: Vec<Tensor> =
        lstm.params().iter().map(|param| param.tensor()).chain([x.clone()]).collect();
    let step = plan(&lstm.forward(&x).0.square().sum(..).grad(&inputs).unwrap());
    let products = 6 * 2 * (32 * 128) * 256 * 1024;
    assert!(step.flops() < products / 8 * 9 && step.launches() < 9 * 128, "{step}");
}

#[test]
fn recurrent_layers_start_as_pytorchs_and_drop_out_between_layers() {
    let device = Device::cpu();
    let config = RecurrentConfig::new().dropout(0.5);
    let [one, two] = [1, 2].map(|count| Gru::new(&device, 3, 64, config.clone().num_layers(count)));
    for (name, param) in two.named_params() {
        let largest = param.tensor().abs().max(..).item::<f32>().unwrap();
        assert!((0.11..=0.125).contains(&largest), "{name}: {largest}");
    }
    let x = wave(&device, [2, 3, 3], 0.0);
    let is_steady = |gru: &Gru| values(&gru.forward(&x).0) == values(&gru.forward(&x).0);
    assert!(is_steady(&one) && !is_steady(&two));
    two.eval();
    assert!(is_steady(&two));
}

#[test]
fn padding_counts_for_nothing_and_lengths_are_checked() {
    let device = Device::cpu();
    let gru = Gru::new(&device, 3, 4, RecurrentConfig::new().bidirectional(true));
    let (x, weight) = (wave(&device, [1, 4, 3], 0.0), gru.params()[0].tensor());
    let all = |(y, h): (Tensor, Tensor)| with_gradients(&(y.sum(..) + h.sin().sum(..)), &[&weight]);
    let padded = |length: i32| {
        let lengths = integers(&device, &[length], [1]);
        all(gru.forward_with(&x.pad_with(1, 0, 2, f64::NAN), None, Some(&lengths)))
    };
    assert_close(&results(&padded(4)), &results(&all(gru.forward(&x))), 1e-5);
    for length in [-1, 7] {
        assert_eq!(run(&padded(length)).unwrap_err().kind(), ErrorKind::ConditionFailed);
    }
}

#[test]
fn an_lstm_never_needs_all_of_its_gates_at_once() {
    let step = |device: &Device| {
        device.set_seed(1);
        let lstm = Lstm::new(device, 2, 8, RecurrentConfig::new());
        let params: Vec<Tensor> = lstm.params().iter().map(|param| param.tensor()).collect();
        let (_, [h, _]) = lstm.forward(&wave(device, [64, 256, 2], 0.0));
        with_gradients(&h.square().sum(..), &Vec::from_iter(&params))
    };
    let gates = 4 * 64 * 256 * 32;
    let tight = step(&with_budget(DeviceKind::Cpu, gates * 3 / 4));
    assert_close(&results(&tight), &results(&step(&Device::cpu())), 1e-4);
}
