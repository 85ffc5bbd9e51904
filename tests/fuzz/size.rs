//! Sizes as people type them.

use tightrope::Bytes;

pub fn parse(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let size = match text.parse::<Bytes>() {
        Ok(size) => size,
        Err(error) => {
            assert!(error.to_string().contains(&*text));
            return false;
        }
    };
    assert!(!text.contains('-'));
    assert_eq!(format!(" {} ", text.to_ascii_uppercase()).parse::<Bytes>().unwrap(), size);
    assert_eq!(size.get().to_string().parse::<Bytes>().unwrap(), size);
    // A size is printed to a tenth of its unit, which may round the very largest out of range.
    if size.get() < 1 << 63 {
        let printed: Bytes = size.to_string().parse().unwrap();
        assert!(printed.get().abs_diff(size.get()) <= size.get() / 19);
    }
    true
}
