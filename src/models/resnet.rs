//! ResNet, with the parameter names of `timm` and `torchvision`.

use serde_json::json;
use tightrope::io::Safetensors;
use tightrope::nn::{BatchNorm, Conv2d, Fan, Init, Linear};
use tightrope::{Conv, Device, Pool, Result, Tensor, module, scope};

use super::config::{Fields, check_sizes, check_weights};

/// Each architecture, with the blocks in its four stages and whether they are bottlenecks.
const ARCHITECTURES: [(&str, [usize; 4], bool); 5] = [
    ("resnet18", [2, 2, 2, 2], false),
    ("resnet34", [3, 4, 6, 3], false),
    ("resnet50", [3, 4, 6, 3], true),
    ("resnet101", [3, 4, 23, 3], true),
    ("resnet152", [3, 8, 36, 3], true),
];

/// The settings of a [`ResNet`].
///
/// ```
/// use tightrope::models::ResNetConfig;
///
/// let mut config = ResNetConfig::named("resnet50")?;
/// config.num_classes = 10;
/// assert_eq!(config.blocks, [3, 4, 6, 3]);
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ResNetConfig {
    /// The blocks in each stage.
    pub blocks: [usize; 4],
    /// Whether a block has three convolutions and widens by four, or else two.
    pub bottleneck: bool,
    /// The channels of the first stage. Each later one doubles them.
    pub width: usize,
    /// The channels of an image.
    pub in_chans: usize,
    /// The number of logits.
    pub num_classes: usize,
}

impl ResNetConfig {
    /// `resnet18`, `resnet34`, `resnet50`, `resnet101` or `resnet152`, for ImageNet.
    pub fn named(architecture: &str) -> Result<Self> {
        Self::from_json(&json!({ "architecture": architecture }).to_string())
    }

    /// Reads the `config.json` of a `timm` model.
    ///
    /// # Errors
    /// If it is malformed, or asks for an architecture or an option that this model does not have.
    pub fn from_json(text: &str) -> Result<Self> {
        let fields = Fields::parse(text)?;
        fields.allow("model_type", &[json!("timm_wrapper")])?;
        fields.allow("architecture", &ARCHITECTURES.map(|(name, ..)| json!(name)))?;
        fields.allow("global_pool", &[json!("avg")])?;
        fields.allow("model_args", &[json!({})])?;
        let architecture: String = fields.required("architecture")?;
        let (_, blocks, bottleneck) = (ARCHITECTURES.into_iter())
            .find(|(name, ..)| *name == architecture)
            .expect("no other was allowed");
        let pretrained = Fields::new(fields.get("pretrained_cfg")?.unwrap_or_default());
        let [in_chans, ..] = pretrained.or("input_size", [3; 3])?;
        let num_classes = fields.or("num_classes", pretrained.or("num_classes", 1000)?)?;
        Ok(Self { blocks, bottleneck, width: 64, in_chans, num_classes })
    }
}

module! {
    /// The residual network of He et al., "Deep Residual Learning for Image Recognition" (2015).
    ///
    /// ```
    /// use tightrope::models::{ResNet, ResNetConfig};
    /// use tightrope::{Device, Tensor, nn::Linear};
    ///
    /// let device = Device::cpu();
    /// let mut model = ResNet::new(&device, ResNetConfig::named("resnet18")?)?;
    /// model.fc = Linear::new(&device, 512, 10);
    /// assert_eq!(model.forward(&Tensor::zeros(&device, [2, 3, 64, 64])).shape(), [2, 10]);
    /// # Ok::<(), tightrope::Error>(())
    /// ```
    #[derive(Debug)]
    pub struct ResNet {
        conv1: Conv2d,
        bn1: BatchNorm,
        layer1: Vec<Block>,
        layer2: Vec<Block>,
        layer3: Vec<Block>,
        layer4: Vec<Block>,
        /// The classifier. For classes of your own, replace it after loading the weights.
        pub fc: Linear,
    }
}

impl ResNet {
    /// A model with random weights. They take no memory or time until a step needs them.
    ///
    /// # Errors
    /// If one of the config's sizes is zero or absurd.
    pub fn new(device: &Device, config: ResNetConfig) -> Result<Self> {
        check_sizes(&config.blocks.map(|blocks| ("blocks", blocks, 1 << 10)))?;
        check_sizes(&[
            ("width", config.width, 1 << 14),
            ("in_chans", config.in_chans, 1 << 14),
            ("num_classes", config.num_classes, 1 << 24),
        ])?;
        // The last stage is the widest, and has most of the weights.
        let widest = config.width << 3;
        let features = if config.bottleneck { 4 * widest } else { widest };
        check_weights(&[
            [1, config.width, 7 * 7 * config.in_chans],
            [config.blocks[3], widest, 3 * 3 * widest],
            [1, features, config.num_classes],
        ])?;
        let (conv1, bn1) = conv_norm(device, config.in_chans, config.width, 7, 2);
        let mut channels = config.width;
        let [layer1, layer2, layer3, layer4] = std::array::from_fn(|stage| {
            let block = |position: usize| {
                let stride = if stage > 0 && position == 0 { 2 } else { 1 };
                Block::new(device, &mut channels, config.width << stage, stride, config.bottleneck)
            };
            (0..config.blocks[stage]).map(block).collect()
        });
        let fc = Linear::new(device, channels, config.num_classes);
        Ok(Self { conv1, bn1, layer1, layer2, layer3, layer4, fc })
    }

    /// Takes the weights of a `timm` checkpoint.
    ///
    /// # Errors
    /// If the file and the config describe different models.
    pub fn load(&self, weights: &Safetensors) -> Result<()> {
        weights.load_renamed(self, str::to_owned, |name| name.ends_with(".num_batches_tracked"))
    }

    /// Maps images `[batch, in_chans, height, width]` to logits `[batch, num_classes]`.
    pub fn forward(&self, images: &Tensor) -> Tensor {
        let features = self.features(images);
        scope("head", || self.fc.forward(&features))
    }

    /// Maps images to what the classifier sees, `[batch, channels]`.
    pub fn features(&self, images: &Tensor) -> Tensor {
        let mut x = scope("stem", || {
            let x = self.bn1.forward(&self.conv1.forward(images)).relu();
            x.max_pool2d(Pool::new(3).stride(2).padding(1))
        });
        for (stage, blocks) in (1..).zip([&self.layer1, &self.layer2, &self.layer3, &self.layer4]) {
            for (position, block) in blocks.iter().enumerate() {
                x = scope(format_args!("stage {stage}/block {position}"), || block.forward(&x));
            }
        }
        x.mean([2, 3])
    }
}

#[track_caller]
fn conv_norm(
    device: &Device,
    inputs: usize,
    outputs: usize,
    size: usize,
    stride: usize,
) -> (Conv2d, BatchNorm) {
    let options = Conv::new().stride(stride).padding(size / 2);
    let conv = Conv2d::new(device, inputs, outputs, [size; 2], options).without_bias();
    Init::KaimingNormal(Fan::Out).apply(&conv.weight);
    (conv, BatchNorm::new(device, outputs))
}

module! {
    #[derive(Debug)]
    struct Block {
        conv1: Conv2d,
        bn1: BatchNorm,
        conv2: Conv2d,
        bn2: BatchNorm,
        conv3: Option<Conv2d>,
        bn3: Option<BatchNorm>,
        downsample: Option<(Conv2d, BatchNorm)>,
    }
}

impl Block {
    /// `channels` are those that come in, and become those that go out.
    fn new(
        device: &Device,
        channels: &mut usize,
        width: usize,
        stride: usize,
        bottleneck: bool,
    ) -> Self {
        let outputs = if bottleneck { 4 * width } else { width };
        let inputs = std::mem::replace(channels, outputs);
        let ((conv1, bn1), (conv2, bn2)) = match bottleneck {
            true => {
                (conv_norm(device, inputs, width, 1, 1), conv_norm(device, width, width, 3, stride))
            }
            false => {
                (conv_norm(device, inputs, width, 3, stride), conv_norm(device, width, width, 3, 1))
            }
        };
        let (conv3, bn3) = bottleneck.then(|| conv_norm(device, width, outputs, 1, 1)).unzip();
        let changes_shape = stride > 1 || inputs != outputs;
        let downsample = changes_shape.then(|| conv_norm(device, inputs, outputs, 1, stride));
        Self { conv1, bn1, conv2, bn2, conv3, bn3, downsample }
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let mut y = self.bn1.forward(&self.conv1.forward(x)).relu();
        y = self.bn2.forward(&self.conv2.forward(&y));
        if let (Some(conv), Some(norm)) = (&self.conv3, &self.bn3) {
            y = norm.forward(&conv.forward(&y.relu()));
        }
        match &self.downsample {
            Some((conv, norm)) => (y + norm.forward(&conv.forward(x))).relu(),
            None => (y + x).relu(),
        }
    }
}
