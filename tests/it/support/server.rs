//! A fleet's server.

use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use redis::FromRedisValue;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Gate, closed_port, eventually, pause, raw_site};

pub struct Server {
    pub port: u16,
    process: Child,
}

impl Server {
    pub async fn start() -> Self {
        Self::start_at(closed_port(), &[]).await
    }

    pub async fn start_at(port: u16, options: &[&str]) -> Self {
        let mut command =
            Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()));
        command.args(["--bind", "127.0.0.1", "--save", "", "--requirepass", "hunter2"]);
        command.args(["--port", &port.to_string()]).args(options).stdout(Stdio::null());
        let server = Self { port, process: command.spawn().unwrap() };
        eventually("the server", async || server.connection().ok()).await;
        server
    }

    pub fn url(&self) -> String {
        format!("redis://:hunter2@127.0.0.1:{}", self.port)
    }

    fn connection(&self) -> redis::RedisResult<redis::Connection> {
        redis::Client::open(self.url())?.get_connection()
    }

    pub fn query<T: FromRedisValue>(&self, words: &[&str]) -> T {
        redis::cmd(words[0]).arg(&words[1..]).query(&mut self.connection().unwrap()).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.process.id().try_into().unwrap()), signal).unwrap();
    }

    /// A relay to the server that holds back each reply. Gives its URL.
    pub async fn slow_link(&self, millis: u64) -> String {
        let server_port = self.port;
        let port = raw_site(move |mut gate| async move {
            let mut server = TcpStream::connect(("127.0.0.1", server_port)).await.unwrap();
            let ((mut from_gate, mut to_gate), (mut from_server, mut to_server)) =
                (gate.split(), server.split());
            let replies = async {
                let mut chunk = vec![0; 1 << 16];
                while let length @ 1.. = from_server.read(&mut chunk).await? {
                    pause(millis).await;
                    to_gate.write_all(&chunk[..length]).await?;
                }
                Ok(())
            };
            let _ = tokio::try_join!(tokio::io::copy(&mut from_gate, &mut to_server), replies);
        });
        format!("redis://:hunter2@127.0.0.1:{}", port.await)
    }

    pub fn gates<const N: usize>(&self, settings: &str) -> [Gate; N] {
        [(); N].map(|()| Gate::start(&format!("fleet.url = \"{}\"\n{settings}", self.url())))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
