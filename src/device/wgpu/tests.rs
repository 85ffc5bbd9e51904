use std::io::Write;

use super::*;
use crate::ErrorKind;

#[test]
fn reads_from_a_lost_device_are_errors() {
    pollster::block_on(async {
        let mut backend = match Wgpu::open(Limits::default(), Ledger::new()).await {
            Ok(backend) => backend,
            Err(error) => {
                assert!(std::env::var_os("TIGHTROPE_NO_SKIP").is_none(), "wgpu: {error}");
                return writeln!(std::io::stderr(), "wgpu: skipped ({error})").unwrap();
            }
        };
        backend.start().await.unwrap();
        let buffer = backend.allocate(256).await.unwrap();
        backend.write(&buffer, 4, &[7, 8]).await.unwrap();
        let mut words = [0; 2];
        backend.read(&buffer, 4, &mut words).await.unwrap();
        assert_eq!(words, [7, 8]);

        backend.gpu.device.destroy();
        let error = backend.read(&buffer, 4, &mut words).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Device);
        assert_eq!(backend.wait().await.unwrap_err().kind(), ErrorKind::Device);
    });
}
