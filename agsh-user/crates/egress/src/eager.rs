//! A stream wrapper whose reads return all the data that has arrived, where TLS would return one record at a time.
//!
//! Each chunk of a reply costs two hand-overs between tasks and a write, so larger chunks make downloads faster.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub(crate) struct EagerReader<T> {
    stream: T,
    /// An error that followed some data in the last read. The next read returns it.
    error: Option<io::Error>,
}

impl<T> EagerReader<T> {
    pub(crate) fn new(stream: T) -> Self {
        Self { stream, error: None }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for EagerReader<T> {
    fn poll_read(mut self: Pin<&mut Self>, task: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if let Some(error) = self.error.take() {
            return Poll::Ready(Err(error));
        }
        let start = buffer.filled().len();
        loop {
            let before = buffer.filled().len();
            let read = Pin::new(&mut self.stream).poll_read(task, buffer);
            if matches!(read, Poll::Ready(Ok(()))) && buffer.filled().len() > before && buffer.remaining() > 0 {
                continue;
            }
            if before == start {
                return read;
            }
            if let Poll::Ready(Err(error)) = read {
                self.error = Some(error);
            }
            return Poll::Ready(Ok(()));
        }
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for EagerReader<T> {
    fn poll_write(mut self: Pin<&mut Self>, task: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(task, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(task, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(task)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt as _;

    use super::*;

    /// A reader that returns one scripted result for each read.
    struct Pieces(Vec<Poll<io::Result<&'static [u8]>>>);

    impl AsyncRead for Pieces {
        fn poll_read(mut self: Pin<&mut Self>, _: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
            self.0.remove(0).map_ok(|piece| buffer.put_slice(piece))
        }
    }

    #[tokio::test]
    async fn one_read_returns_all_available_bytes_and_defers_an_error() {
        let piece = |text: &'static str| Poll::Ready(Ok(text.as_bytes()));
        let cut = Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
        let mut stream = EagerReader::new(Pieces(vec![piece("a"), piece("b"), Poll::Pending, piece("c"), cut]));
        let mut buffer = [0; 8];
        for expected in [Ok("ab".as_bytes()), Ok(b"c"), Err(io::ErrorKind::UnexpectedEof)] {
            assert_eq!(
                stream.read(&mut buffer).await.map(|len| &buffer[..len]).map_err(|error| error.kind()),
                expected
            );
        }
    }
}
