//! Follows a ring, and says where each key on standard input lives.
//!
//! ```text
//! echo alice/photos/beach.jpg | cargo run --example place -- http://127.0.0.1:7000
//! ```

use ringway::{client::Follower, placement::Key};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let follower = Follower::builder(std::env::args().skip(1)).start().await?;
    // Reading blocks, so it goes on another thread, and the follower keeps polling on this one.
    while let Some(line) = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await?.transpose()? {
        let mut parts = line.splitn(3, '/');
        let [account, bucket, name] = std::array::from_fn(|_| parts.next().unwrap_or_default());
        let ring = follower.ring();
        let place = ring.locate(&Key::new(account, bucket, name)?);
        println!("{line:?} is {} on {} at {}", place.state(), place.pnode().name(), place.pnode().urls()[0]);
    }
    follower.close().await;
    Ok(())
}
