// TensorFlow's server always asks for the wildcard address. Preloaded into a worker, this gives it
// 127.0.0.1 instead.
#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

extern "C" int bind(int socket, const sockaddr* address, socklen_t size) noexcept {
  sockaddr_in four;
  sockaddr_in6 six;
  if (address->sa_family == AF_INET) {
    four = *reinterpret_cast<const sockaddr_in*>(address);
    inet_pton(AF_INET, "127.0.0.1", &four.sin_addr);
    address = reinterpret_cast<const sockaddr*>(&four);
  } else if (address->sa_family == AF_INET6) {
    six = *reinterpret_cast<const sockaddr_in6*>(address);
    inet_pton(AF_INET6, "::ffff:127.0.0.1", &six.sin6_addr);
    address = reinterpret_cast<const sockaddr*>(&six);
  }
  return syscall(SYS_bind, socket, address, size);
}
