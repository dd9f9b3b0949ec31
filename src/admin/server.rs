//! Accepts the admin port's connections. They need no token, so they must not be able to take the
//! descriptors that clients need, nor to keep an operator out.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::api::{Api, router};

const MOST_CONNECTIONS: u64 = 128;
/// The admin port gets at most one in so many of the process's descriptors.
const DESCRIPTORS_PER_CONNECTION: u64 = 8;
/// For the head of a request, and so also between two requests.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const AFTER_ERROR: Duration = Duration::from_millis(20);

struct Open {
    task: JoinHandle<()>,
    /// Its connection has a clone, and so has a request that is being handled.
    users: Arc<()>,
}

/// Serves until the returned value is dropped, and then finishes the requests that it has.
pub fn serve(listener: std::net::TcpListener, api: Arc<Api>) -> io::Result<watch::Sender<()>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
    let (close, closed) = watch::channel(());
    std::thread::spawn(move || runtime.block_on(accept(listener, router(api), closed)));
    Ok(close)
}

async fn accept(listener: TcpListener, router: Router, mut closed: watch::Receiver<()>) {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let most = (descriptors / DESCRIPTORS_PER_CONNECTION).min(MOST_CONNECTIONS) as usize;
    let mut open = VecDeque::<Open>::new();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = closed.changed() => break,
        };
        let Ok((stream, _)) = accepted else {
            tokio::time::sleep(AFTER_ERROR).await;
            continue;
        };
        open.retain(|it| !it.task.is_finished());
        if open.len() >= most {
            let oldest_idle = open.iter().position(|it| Arc::strong_count(&it.users) <= 2);
            let Some(evicted) = oldest_idle.and_then(|index| open.remove(index)) else { continue };
            evicted.task.abort();
            evicted.task.await.ok();
        }
        let users = Arc::new(());
        let task = tokio::spawn(converse(stream, router.clone(), users.clone(), closed.clone()));
        open.push_back(Open { task, users });
    }
    drop(listener);
    for Open { task, .. } in open {
        task.await.ok();
    }
}

async fn converse(
    stream: TcpStream,
    router: Router,
    user: Arc<()>,
    mut closed: watch::Receiver<()>,
) {
    let routes = TowerToHyperService::new(router);
    let service = service_fn(move |request| {
        let user = user.clone();
        let response = routes.call(request);
        async move {
            let _busy = user;
            response.await
        }
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .serve_connection(TokioIo::new(stream), service);
    let mut connection = std::pin::pin!(connection);
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        _ = closed.changed() => connection.as_mut().graceful_shutdown(),
    }
    connection.await.ok();
}
