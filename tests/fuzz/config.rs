//! The JSON files of a model's folder: its config, an adapter's config, and the index of its shards.

use std::path::{Component, Path};

use tightrope::Tensor;
use tightrope::io::Safetensors;
use tightrope::models::{Gpt2Config, LanguageModel, LlamaConfig, ResNet, ResNetConfig};
use tightrope::nn::{Linear, Lora};

use super::{device, file, safetensors};

/// A deeper model is only more of the same, and slow to build.
const MOST_LAYERS: usize = 2;

pub fn read(input: &[u8]) -> bool {
    let (text, path) = (String::from_utf8_lossy(input), file("config.json", input));
    [language_model(&text), resnet(&text), adapter(&path), index(&path)].contains(&true)
}

fn language_model(text: &str) -> bool {
    let layers = (Gpt2Config::from_json(text).map(|config| config.n_layer))
        .or_else(|_| LlamaConfig::from_json(text).map(|config| config.num_hidden_layers));
    if layers.is_ok_and(|layers| layers > MOST_LAYERS) {
        return false;
    }
    let Ok(model) = LanguageModel::from_json(&device(), text, None) else { return false };
    let tokens = Tensor::full(&device(), [1, 1], 0);
    assert_eq!(model.forward(&tokens).shape(), [1, 1, model.vocab_size()]);
    true
}

fn resnet(text: &str) -> bool {
    let Ok(mut config) = ResNetConfig::from_json(text) else { return false };
    config.blocks = [1; 4];
    let Ok(model) = ResNet::new(&device(), config.clone()) else { return false };
    let images = Tensor::zeros(&device(), [2, config.in_chans, 32, 32]);
    assert_eq!(model.forward(&images).shape(), [2, config.num_classes]);
    true
}

fn adapter(config: &Path) -> bool {
    const HEADER: &[u8] = br#"{
        "base_model.model.0.lora_A.weight": {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]},
        "base_model.model.0.lora_B.weight": {"dtype": "F32", "shape": [2, 1], "data_offsets": [8, 16]}
    }"#;
    thread_local! {
        static WEIGHTS: Safetensors = Safetensors::open(safetensors("adapter", HEADER)).unwrap();
    }
    let model = [Linear::from_weight(tightrope::Param::new(Tensor::ones(&device(), [2, 2])))];
    let Ok(lora) = WEIGHTS.with(|weights| Lora::load(&model, config, weights)) else {
        return false;
    };
    assert_eq!(lora.config().rank, 1);
    // The adapter's weights are zeros.
    let output = model[0].forward(&Tensor::ones(&device(), [2]));
    assert_eq!(output.to_vec::<f32>().unwrap(), [2.0; 2]);
    true
}

fn index(path: &Path) -> bool {
    let Ok(names) = Safetensors::shard_names(path) else { return false };
    for name in names {
        assert!(Path::new(&name).components().eq([Component::Normal(name.as_ref())]));
    }
    true
}
