use tightrope::models::{Gpt2, Gpt2Config};
use tightrope::optim::AdamW;
use tightrope::{Device, Result, Tensor};

use super::{Backward, Size, Workload};

/// The model learns to predict this text's next byte.
const TEXT: &[u8] = include_bytes!("../../../../LICENSE-APACHE");

pub fn build(device: &Device, size: Size) -> Result<Workload> {
    let mut config = Gpt2Config::default().with_dropout(0.0);
    let (shape @ [batch, length], lr) = match size {
        Size::Full => {
            config.n_layer = 6;
            ([4, 512], 1e-4)
        }
        Size::Small => {
            (config.vocab_size, config.n_positions) = (128, 64);
            (config.n_layer, config.n_embd, config.n_head) = (2, 64, 2);
            ([8, 64], 3e-3)
        }
    };
    let model = Gpt2::new(device, config)?;
    let optimizer = AdamW::new(&model).lr(lr);

    let device = device.clone();
    Ok(Workload::new(Backward::AdamW(optimizer), move |step| {
        let byte = move |at: usize| i32::from(TEXT[(step * batch * length + at) % TEXT.len()]);
        let tokens = Tensor::from_fn(&device, shape, byte);
        let targets = Tensor::from_fn(&device, shape, move |at| byte(at + 1));
        model.loss(&tokens, &targets)
    }))
}
